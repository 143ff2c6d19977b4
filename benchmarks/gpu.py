"""Times the CUDA kernels against PyTorch, after checking them against float64.

It needs no TensorFlow. `python -m build_support.check_cuda` builds `cuda_core` and then runs it.
"""

from __future__ import annotations

import functools
import statistics
import time
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cuda_core
import gpu_workloads
import torch
from absl import app, flags
from gpu_workloads import Function, Workload

_DTYPE = flags.DEFINE_enum("dtype", "float16", ["float16", "bfloat16", "float32"], "The type.")
_ONLY = flags.DEFINE_list("only", None, "The workloads to run. By default, all.")
_REPEATS = flags.DEFINE_integer("repeats", 30, "Timed runs of each contender.", lower_bound=1)
_EMULATED = flags.DEFINE_bool("emulated", False, "Try the program out at tiny sizes, on the host.")

# In roundings of the type, of the root mean square of a tensor.
_TOLERANCES = {"float16": 4, "bfloat16": 4, "float32": 64}

Job = Callable[[], Any]


def _device() -> Any:
    """As a context it makes tensors there, but also slows PyTorch: nothing is timed inside one."""
    return torch.device("cpu" if _EMULATED.value else "cuda")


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


def _results(function: Function, inputs: Sequence[Any]) -> list[Any]:
    results = function(*inputs)
    return results if isinstance(results, list) else [results]


class _Problem:
    """A workload with random inputs and upstream gradients."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        dtype = getattr(torch, _DTYPE.value)
        self.inputs = [torch.randn(shape, dtype=dtype) / 2 for shape in workload.shapes]
        self.upstreams = [torch.randn_like(x).contiguous() for x in self.forward(workload.eager)]
        self.owners = workload.gradients or range(len(self.inputs))
        self.trained = [i for i in self.owners if i not in workload.frozen]

    def forward(self, function: Function) -> list[Any]:
        return _results(function, self.inputs)

    def both(self, function: Function, dtype: Any = None) -> list[Any]:
        inputs = [x.detach().to(dtype) for x in self.inputs]
        trained = [inputs[i].requires_grad_() for i in self.trained]
        results = _results(function, inputs)
        upstreams = [x.to(dtype) for x in self.upstreams]
        return [*results, *torch.autograd.grad(results, trained, upstreams)]

    def fused_jobs(self) -> tuple[Job, Job, float]:
        """Forward, both, and their largest relative error."""
        op, arguments = self.workload.op, self.workload.arguments(*self.inputs)
        forward = _PreparedCall(op, arguments)
        names = ("upstream",) if len(self.upstreams) == 1 else ("dquery", "dkey", "dvalue")
        more = dict(zip(names, self.upstreams, strict=True))
        more.update(zip(("output", "statistics"), forward.outputs, strict=False))
        skip = [i for i, owner in enumerate(self.owners) if owner not in self.trained]
        backward = _PreparedCall(op + "Grad", {**arguments, **more}, skip)

        def both() -> None:
            forward()
            backward()

        both()
        actual = forward.outputs[: len(names)]
        actual += [x for i, x in enumerate(backward.outputs) if i not in skip]
        pairs = zip(actual, self.both(self.workload.eager, torch.float64), strict=True)
        errors = torch.stack([(x - exact).norm() / exact.norm() for x, exact in pairs])
        return forward, both, errors.detach().max().item()


def _seconds(job: Job) -> float:
    if _EMULATED.value:
        began = time.perf_counter()
        job()
        return time.perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # This empties the L2 cache, and gives the host time to get ahead of the device.
    torch.zeros(1 << 31, dtype=torch.uint8, device=_device())
    start.record()
    job()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def _medians(jobs: Mapping[str, Job]) -> dict[str, float]:
    warm_up = 3
    rounds = [[_seconds(job) for job in jobs.values()] for _ in range(warm_up + _REPEATS.value)]
    return dict(zip(jobs, map(statistics.median, zip(*rounds[warm_up:], strict=True)), strict=True))


def _copy_bandwidth() -> float:
    """In bytes read and written for each second."""
    source = torch.randn(64 if _EMULATED.value else 1 << 28, device=_device())
    target = torch.empty_like(source)
    return 2 * source.nbytes / _medians({"copy": lambda: target.copy_(source)})["copy"]


def _report(workload: Workload, bandwidth: float) -> bool:
    """Prints one line, and returns whether the kernels were right."""
    with _device():
        problem = _Problem(workload)
        *fused, error = problem.fused_jobs()
        rival = _Problem(workload.rival) if workload.rival else problem
    dtype = problem.inputs[0].dtype
    line = f"{workload.name:20}{error:8.0e}"
    if not error <= _TOLERANCES[_DTYPE.value] * torch.finfo(dtype).eps:
        print(line, " WRONG")
        return False

    torch.compiler.reset()
    compiled = torch.compile(
        rival.workload.eager, backend="eager" if _EMULATED.value else "inductor"
    )
    baselines = {"eager": rival.workload.eager, "compiled": compiled, **workload.other_baselines}
    try:
        rival.both(compiled)
    except torch._dynamo.exc.TorchDynamoException as failure:
        print(f"{workload.name}: torch.compile is left out: {str(failure).splitlines()[0]}")
        del baselines["compiled"]
    own_seconds = []
    for own, mode in zip(fused, (rival.forward, rival.both), strict=True):
        jobs = {name: functools.partial(mode, function) for name, function in baselines.items()}
        seconds = _medians({"fused": own, **jobs})
        own_seconds.append(seconds.pop("fused"))
        best = min(seconds, key=seconds.__getitem__)
        line += f"{own_seconds[-1] * 1e3:12.3f}{seconds[best] / own_seconds[-1]:7.2f} {best:9}"
    if workload.elements_moved:
        line += f"{workload.elements_moved * dtype.itemsize / own_seconds[0] / bandwidth:8.0%}"
    print(line, flush=True)
    return True


def main(arguments: Sequence[str]) -> int:
    if len(arguments) > 1:
        raise app.UsageError(f"unexpected arguments: {arguments[1:]}")
    torch.manual_seed(0)
    with _device():
        workloads = {each.name: each for each in gpu_workloads.workloads(tiny=_EMULATED.value)}
    if unknown := set(_ONLY.value or ()) - workloads.keys():
        raise app.UsageError(f"--only has {sorted(unknown)}, but takes {', '.join(workloads)}")
    bandwidth = _copy_bandwidth()
    if _EMULATED.value:
        print("On the emulator, at tiny sizes: these times mean nothing.")
    else:
        print(f"{torch.cuda.get_device_name()}, which copies {bandwidth / 1e9:.0f} GB/s")
    print(f"{_DTYPE.value}. A ratio is the fastest PyTorch time over ours.")
    timings = "".join(
        f"{mode + ' ms':>12}{'ratio':>7} {'against':9}" for mode in ("forward", "both")
    )
    print(f"{'workload':20}{'error':>8}{timings}{'of copy':>8}")
    right = [_report(workloads[name], bandwidth) for name in _ONLY.value or workloads]
    return 0 if all(right) else 1


if __name__ == "__main__":
    app.run(main)
