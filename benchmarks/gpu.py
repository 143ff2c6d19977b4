"""Times the CUDA kernels against PyTorch, after checking them against float64.

It needs no TensorFlow. `python -m tools.check_cuda` builds `cuda_core` and then runs it.
"""

from __future__ import annotations

import dataclasses
import statistics
import sys
import time
import traceback
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

# For the oracle of dropout.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))

import cuda_core
import torch
from absl import app, flags

if not __package__:
    import _as_file  # noqa: F401

from benchmarks.peers import torch_exact, torch_jobs
from benchmarks.workloads import jobs, workload_list
from benchmarks.workloads.core_ops import core_call
from tools.journal import Journal, device_is_lost

_DTYPE = flags.DEFINE_enum("dtype", "float16", ["float16", "bfloat16", "float32"], "The type.")
_ONLY = flags.DEFINE_list(
    "only", list(workload_list.GPU_ORDER), "Names, or shell patterns, to run."
)
_REPEATS = flags.DEFINE_integer("repeats", 30, "Timed runs of each contender.", lower_bound=1)
_EMULATED = flags.DEFINE_bool("emulated", False, "Try the program out at tiny sizes, on the host.")

# In roundings of the type, of the root mean square of a tensor.
_TOLERANCES = {"float16": 4, "bfloat16": 4, "float32": 64}

# A baseline further than this from float64 does some other job.
_BASELINE_TOLERANCE = 0.05
_SHORT_NAMES = {
    job.name.rpartition("_")[0]: job.name for job in workload_list.of_kind(jobs.BlockEinsum)
}
_MODES = ("forward", "both")

Call = Callable[[], Any]


def _device() -> Any:
    """As a context it makes tensors there, but also slows PyTorch: nothing is timed inside one."""
    return torch.device("cpu" if _EMULATED.value else "cuda")


def _tensor(spec: jobs.Input) -> Any:
    values = (
        spec.scale * torch.randn(spec.shape) if spec.values is None else torch.tensor(spec.values)
    )
    if not values.is_floating_point():
        return values
    return values.to(getattr(torch, _DTYPE.value)).requires_grad_(spec.trained)


def _described(value: Any) -> Any:
    if isinstance(value, list):
        return [_described(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    dtype = types.SimpleNamespace(name=str(value.dtype).removeprefix("torch."))
    return types.SimpleNamespace(dtype=dtype, shape=value.shape, address=value.data_ptr())


class _PreparedCall:
    """A core op with its memory, on the default stream, which is PyTorch's too."""

    def __init__(self, op: str, arguments: dict[str, Any], skip: Sequence[int] = ()) -> None:
        # The call holds only their addresses.
        self.arguments = arguments
        described = {name: _described(value) for name, value in arguments.items()}
        self._call = cuda_core.Call(op, described, list(skip))
        self.outputs = [
            torch.full(shape, torch.nan, dtype=getattr(torch, dtype))
            for dtype, shape in self._call.outputs
        ]
        self._scratch = torch.empty(self._call.scratch_bytes, dtype=torch.uint8)

    def __call__(self) -> None:
        self._call.launch([x.data_ptr() for x in self.outputs], self._scratch.data_ptr())


def _relative_error(actual: Sequence[Any], exact: Sequence[Any]) -> float:
    pairs = zip(actual, exact, strict=True)
    return torch.stack([(x - wanted).norm() / wanted.norm() for x, wanted in pairs]).max().item()


class _Problem:
    """A job with random inputs and upstream gradients, and its results in float64."""

    def __init__(self, job: jobs.Job) -> None:
        self._job = job
        self._inputs = self._baseline_inputs = list(map(_tensor, job.inputs()))
        if isinstance(job, jobs.BlockEinsum):
            self._baseline_inputs = list(map(_tensor, job.dense_inputs()))
        self._call = core_call(job, torch.tensor, *self._inputs)
        self._definition = torch_exact.definition_of(job)
        self._forward = _PreparedCall(self._call.op, self._call.arguments)
        self._results = self._forward.outputs[: len(self._call.upstreams)]
        self._upstreams = list(map(torch.randn_like, self._results))
        self._exact = torch_jobs.with_gradients(
            self._definition or torch_jobs.versions(job)["eager"].whole,
            [x.double() if x.is_floating_point() else x for x in self._inputs],
            [x.double() for x in self._upstreams],
        )

    def fused(self) -> tuple[tuple[Call, Call], float]:
        """Forward and both, and their largest relative error."""
        call, forward, count = self._call, self._forward, len(self._results)
        trained = [i for i, x in enumerate(self._inputs) if x.requires_grad]
        arguments = call.gradient_arguments(forward.outputs, self._upstreams)
        backward = _PreparedCall(call.op + "Grad", arguments, call.skipped(trained))

        def both() -> None:
            forward()
            backward()

        both()
        actual, exact = list(self._results), self._exact[:count]
        for owner, gradient in zip(call.gradients, backward.outputs, strict=True):
            if owner in trained:
                actual.append(gradient)
                exact.append(self._exact[count + trained.index(owner)])
        return (forward, both), _relative_error(actual, exact)

    def baselines(self) -> tuple[dict[str, tuple[Call, Call]], dict[str, str]]:
        """Forward and both of each PyTorch version that works, and why the others do not."""
        versions = torch_jobs.versions(self._job)
        torch.compiler.reset()
        backend = "eager" if _EMULATED.value else "inductor"
        compiled = torch.compile(versions["eager"].function, backend=backend)
        versions["compiled"] = dataclasses.replace(versions["eager"], function=compiled)
        calls, left_out = {}, {}
        for name, version in versions.items():
            try:
                calls[name] = self._checked_calls(name, version)
            except (torch._dynamo.exc.TorchDynamoException, torch.OutOfMemoryError) as failure:
                left_out[name] = str(failure).partition("\n")[0]
        return calls, left_out

    def _checked_calls(self, name: str, version: torch_jobs.Version) -> tuple[Call, Call]:
        forward, both = version.timed_calls(self._baseline_inputs)
        both()
        if not self._definition:
            actual = torch_jobs.with_gradients(version.whole, self._inputs, self._upstreams)
            if not (error := _relative_error(actual, self._exact)) <= _BASELINE_TOLERANCE:
                raise ArithmeticError(f"PyTorch's {name} version has an error of {error:.1e}")
        return forward, both


def _seconds(call: Call) -> float:
    if _EMULATED.value:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # This empties the L2 cache, and gives the host time to get ahead of the device.
    torch.zeros(1 << 31, dtype=torch.uint8, device=_device())
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _median_milliseconds(calls: Mapping[str, Call]) -> dict[str, float]:
    warm_up = 0 if _EMULATED.value else 3
    rounds = [list(map(_seconds, calls.values())) for _ in range(warm_up + _REPEATS.value)]
    samples = zip(calls, zip(*rounds[warm_up:], strict=True), strict=True)
    return {name: 1e3 * statistics.median(times) for name, times in samples}


def _copy_bandwidth() -> float:
    """In GB read and written for each second."""
    source = torch.randn(64 if _EMULATED.value else 1 << 28, device=_device())
    target = torch.empty_like(source)
    milliseconds = _median_milliseconds({"copy": lambda: target.copy_(source)})["copy"]
    return 2 * source.nbytes / milliseconds / 1e6


def _measure(job: jobs.Job, copy_gbs: float) -> dict[str, Any]:
    """The figures for the results file, with a line for people as its `summary`."""
    torch.manual_seed(0)
    with _device():
        problem = _Problem(job)
        fused, error = problem.fused()
    precision = torch.finfo(getattr(torch, _DTYPE.value))
    if not error <= _TOLERANCES[_DTYPE.value] * precision.eps:
        raise ArithmeticError(f"the kernels are wrong: their error is {error:.1e}")

    baselines, left_out = problem.baselines()
    facts: dict[str, Any] = {"error": error, "copy_gbs": copy_gbs, "left_out": left_out}
    line = f"{job.name:20} error {error:.0e}"
    for i, mode in enumerate(_MODES):
        calls = {name: pair[i] for name, pair in {"fused": fused, **baselines}.items()}
        times = facts[f"{mode}_ms"] = _median_milliseconds(calls)
        best = min(baselines, key=times.__getitem__)
        facts[f"{mode}_ratio"] = times[best] / times["fused"]
        line += f"  {mode} {times['fused']:8.3f} ms {facts[f'{mode}_ratio']:5.2f}x {best:8}"
    moved_gb = job.forward().elements_moved * precision.bits / 8e9
    facts["share_of_copy"] = moved_gb / (facts["forward_ms"]["fused"] / 1e3) / copy_gbs
    line += f" {facts['share_of_copy']:4.0%} of copy"
    return facts | {"summary": line + "".join(f"; no {name}" for name in left_out)}


def main(arguments: Sequence[str]) -> int:
    if len(arguments) > 1:
        raise app.UsageError(f"unexpected arguments: {arguments[1:]}")
    by_name = {job.name: job.tiny() if _EMULATED.value else job for job in workload_list.ALL}
    try:
        names = workload_list.matching([_SHORT_NAMES.get(x, x) for x in _ONLY.value], [*by_name])
    except LookupError as error:
        raise app.UsageError(str(error)) from error
    journal = Journal.of_this_worker()
    names = journal.plan(names)
    copy_gbs = _copy_bandwidth()
    card = (
        "the emulator (these times mean nothing)"
        if _EMULATED.value
        else torch.cuda.get_device_name()
    )
    heading = f"{_DTYPE.value} on {card}, which copies {copy_gbs:.0f} GB/s.\n"
    heading += "A ratio is the fastest PyTorch version's time over ours.\n"
    failed = False
    for name in names:
        journal.start(name)
        try:
            facts = _measure(by_name[name], copy_gbs)
        except Exception:
            failed = True
            print(f"{name} failed. {traceback.format_exc()}", flush=True)
            journal.finish("failed", detail=traceback.format_exc())
            if device_is_lost():
                break
        else:
            facts["summary"], heading = heading + facts["summary"], ""
            print(facts["summary"], flush=True)
            journal.finish("passed", dtype=_DTYPE.value, card=card, **facts)
    # To a supervisor, any other status is a fault of the worker itself.
    return int(failed and not journal.is_supervised)


if __name__ == "__main__":
    app.run(main)
