import gc
import os

import hypothesis
import pytest

pytest_plugins = ["sweeps"]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The GPUs are hidden before anything can import TensorFlow. Only `-m gpu` shows them again.
_USERS_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# After each product, NumPy's spare threads would spin on the processor of the other worker.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Importing TensorFlow and tracing make many objects, and few of them are garbage.
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def _asks_for_gpus(config):
    return config.option.markexpr.strip() == "gpu"


def pytest_ignore_collect(collection_path, config):
    """The CPU's tests make tensors as they are imported, and those do not belong on a card."""
    if _asks_for_gpus(config) and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None


def pytest_configure(config):
    if not _asks_for_gpus(config):
        return
    del os.environ["CUDA_VISIBLE_DEVICES"]
    if _USERS_DEVICES is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = _USERS_DEVICES
    # Otherwise the first of the tests' processes would take all of a card's memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def pytest_runtest_logstart():
    """Frees the last test's garbage, and hides what is left from every later collection.

    TensorFlow keeps many graphs for good, so each full collection would take longer than the last.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def native_kernels():
    """With AMX, "auto" would quietly test stock ops."""
    import tf_fused

    with tf_fused.backend("native"):
        yield


@pytest.fixture(params=["native", "reference"])
def backend(request, native_kernels):
    import tf_fused

    with tf_fused.backend(request.param):
        yield request.param
