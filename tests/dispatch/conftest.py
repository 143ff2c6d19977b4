import pretend
import pytest


@pytest.fixture(autouse=True)
def native_kernels(monkeypatch):
    """These tests run under "auto", on plain hardware unless they ask for more."""
    pretend.no_gpu(monkeypatch)


@pytest.fixture
def with_gpu(native_kernels, monkeypatch):
    pretend.gpu(monkeypatch)


@pytest.fixture
def with_amx(native_kernels, monkeypatch):
    pretend.amx(monkeypatch)
