"""examples/multi_worker.py, which uses every op family, trains alike however it is spread."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import checks
import numpy as np
import pytest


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


def test_two_worker_processes(alone, tmp_path):
    cluster = {"worker": free_addresses(2)}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return train(tmp_path / f"{index}.npz", replicas=2, TF_CONFIG=config, no_proxy="127.0.0.1")

    with ThreadPoolExecutor(2) as threads:
        for weights in threads.map(worker, range(2)):
            assert_same_weights(weights, alone)
