"""What the build decides and says before it compiles anything."""

import os
import sys

import checks
import pytest


def ask_backend(expression, python=sys.executable, **environment):
    program = f"from build_support import native, tensorflow_installation as t; print({expression})"
    done = checks.run_python("-c", program, python=python, **environment)
    return done.stdout.strip() + done.stderr


def test_a_missing_compiler_says_what_to_install(tmp_path):
    message = ask_backend("native.find_compiler()", PATH=str(tmp_path), CXX="")
    assert "needs a C++ compiler and found none" in message
    assert "apt install g++" in message


def test_a_compiler_that_does_not_work_is_named():
    assert "false cannot compile" in ask_backend("native.find_compiler()", CXX="false")


@pytest.fixture
def environment_with(tmp_path):
    """Makes an empty Python environment that seems to hold one distribution."""

    def make(distribution, version):
        checks.output_of("-m", "venv", "--without-pip", tmp_path)
        packages = next(tmp_path.glob("lib/python*/site-packages"))
        (packages / "tensorflow").mkdir()
        (packages / "tensorflow/__init__.py").touch()
        info = packages / f"{distribution.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
        return tmp_path / "bin/python"

    return make


def test_the_users_own_tensorflow_is_pinned_even_from_an_isolated_build(environment_with):
    python = environment_with("tensorflow-cpu", "2.20.1")
    # As under pip, PYTHONPATH leads to a build environment, here one with another TensorFlow.
    others = os.pathsep.join(path for path in sys.path if path.endswith("-packages"))
    assert (
        ask_backend("t.find().requirement", python, PYTHONPATH=others) == "tensorflow-cpu==2.20.*"
    )


def test_an_unsupported_tensorflow_is_refused(environment_with):
    message = ask_backend("t.find()", environment_with("tensorflow", "2.19.0"))
    assert "supports TensorFlow 2.20 to 2.22, but tensorflow 2.19.0 is installed" in message
