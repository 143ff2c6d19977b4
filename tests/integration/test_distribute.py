"""The distributed examples, one of which uses every op family, train alike however spread."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import checks
import numpy as np
import pytest

pytestmark = pytest.mark.slow


def train(weights, *flags, replicas, **environment):
    program = ["examples/multi_worker.py", "--steps=60", f"--weights={weights}", *flags]
    output = checks.output_of(*program, TF_FUSED_BACKEND="native", timeout=300, **environment)
    assert f"replicas: {replicas}" in output
    first, *_, last = (float(line.split()[-1]) for line in output.splitlines() if "loss" in line)
    assert last < 0.8 * first
    return list(np.load(weights).values())


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone") / "weights.npz", replicas=1)


def assert_same_weights(actual, expected):
    for trained, exact in zip(actual, expected, strict=True):
        np.testing.assert_allclose(trained, exact, atol=1e-4)


def test_two_logical_devices(alone, tmp_path):
    assert_same_weights(train(tmp_path / "weights.npz", "--cpu_devices=2", replicas=2), alone)


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def on_two_workers(run):
    """Calls `run(index, environment)` for each at once."""
    cluster = {"worker": free_addresses(2)}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return run(index, {"TF_CONFIG": config, "no_proxy": "127.0.0.1"})

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(worker, range(2)))


def test_two_worker_processes(alone, tmp_path):
    for weights in on_two_workers(lambda i, env: train(tmp_path / f"{i}.npz", replicas=2, **env)):
        assert_same_weights(weights, alone)


def train_on_a_long_context(*flags, replicas, **environment):
    program = ["examples/long_context.py", "--length=600", "--steps=12", *flags]
    lines = checks.output_of(*program, timeout=300, **environment).splitlines()
    assert f"replicas: {replicas}" in lines
    *losses, error = (float(line.split()[-1]) for line in lines if "loss" in line)
    assert losses[-1] < 0.8 * losses[0]
    assert error < 1e-5


def test_a_long_context_on_three_logical_devices():
    train_on_a_long_context("--cpu_devices=3", replicas=3)


def test_a_long_context_on_two_worker_processes():
    on_two_workers(lambda _, environment: train_on_a_long_context(replicas=2, **environment))
