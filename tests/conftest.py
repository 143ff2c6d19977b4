import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# These are the tests of the CPU. Those of a GPU are in tests/cuda.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import hypothesis
import pytest

import tf_fused

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def native_kernels():
    """With AMX, "auto" would quietly test stock ops."""
    with tf_fused.backend("native"):
        yield


@pytest.fixture(params=["native", "reference"])
def backend(request, native_kernels):
    with tf_fused.backend(request.param):
        yield request.param
