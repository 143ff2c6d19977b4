"""Which TensorFlow a build takes under each installer, and how the package's version names it."""

import json
import shutil
import sys
import tarfile
import venv
from pathlib import Path

import checks
import pytest

import tf_fused

# Isolates a build as pip does, and asks the build's question. The slow tests below run pip itself.
INSTALLER = """
import os, subprocess, sys, venv
isolation, folder, source, question = sys.argv[1:]
if isolation == "path":
    python, hiding = sys.executable, {"PYTHONPATH": f"{folder}/site", "PYTHONNOUSERSITE": "1"}
else:
    venv.create(folder, symlinks=True)
    python, hiding = f"{folder}/bin/python", {"PYTHONPATH": ""}
program = f"from build_support.tensorflow_installation import *; print({question})"
subprocess.run([python, "-c", program], env=os.environ | hiding, cwd=source)
"""
VERSION = "python{}.{}".format(*sys.version_info)
records_its_maker = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")
each_isolation = pytest.mark.parametrize(
    "isolation", ["path", pytest.param("venv", marks=records_its_maker)]
)


def packages_of(environment):
    return environment / "lib" / VERSION / "site-packages"


def pretend_to_install(folder, distribution, version, package="tensorflow"):
    (folder / package).mkdir(parents=True, exist_ok=True)
    (folder / package / "__init__.py").touch()
    info = folder / f"{distribution.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")


@pytest.fixture
def users(tmp_path):
    """The user's empty environment."""
    venv.create(tmp_path / "my packages", symlinks=True)
    return tmp_path / "my packages"


@pytest.fixture
def ask(users, tmp_path):
    def ask(question, isolation, folder="pip-build-env-a1b2c3_4", **variables):
        arguments = "-c", INSTALLER, isolation, tmp_path / folder, checks.ROOT, question
        variables = {"PYTHONPATH": ""} | variables
        done = checks.run_python(*arguments, python=users / "bin/python", cwd=tmp_path, **variables)
        return (done.stdout + done.stderr).strip()

    return ask


@each_isolation
def test_the_users_tensorflow_wins_over_one_in_the_build(isolation, ask, users, tmp_path):
    pretend_to_install(packages_of(users), "tensorflow-cpu", "2.20.1")
    build = tmp_path / "pip-build-env-a1b2c3_4"
    for folder in build / "site", packages_of(build):
        pretend_to_install(folder, "tensorflow", "2.22.0")
    answer = ask("build_requirements(), require().requirement, require().label", isolation)
    assert answer == "[] tensorflow-cpu==2.20.* tf2.20.cpu"


@each_isolation
def test_a_tensorflow_on_the_users_path_comes_first(isolation, ask, users, tmp_path):
    pretend_to_install(packages_of(users), "tensorflow", "2.22.0")
    pretend_to_install(tmp_path / "modules", "tensorflow-cpu", "2.21.0")
    answer = ask("require().requirement", isolation, PYTHONPATH="modules")
    assert answer == "tensorflow-cpu==2.21.*"


@each_isolation
def test_tensorflow_is_fetched_for_a_user_who_has_none(isolation, ask, tmp_path):
    assert ask("build_requirements()", isolation) == "['tensorflow>=2.20,<2.23']"
    build = tmp_path / "pip-build-env-a1b2c3_4"
    for folder in build / "site", packages_of(build):
        pretend_to_install(folder, "tensorflow", "2.22.0")
    assert ask("require().label", isolation) == "tf2.22"


def test_a_build_that_cannot_see_the_users_packages_fetches_no_tensorflow(ask, users):
    pretend_to_install(packages_of(users), "tensorflow", "2.20.1")
    answer = ask("build_requirements()", "venv", folder="another-installer")
    assert "this build sees none" in answer and answer.endswith("with --no-build-isolation.")


@pytest.mark.parametrize(
    ("distribution", "version", "message"),
    [
        ("tensorflow", "2.19.0", "TensorFlow 2.20 to 2.22, but tensorflow 2.19.0 is installed"),
        ("tensorflow-rocm", "2.20.0", "comes from none of the packages that tf_fused supports"),
    ],
)
def test_an_unsupported_tensorflow_is_refused(distribution, version, message, ask, users):
    pretend_to_install(packages_of(users), distribution, version)
    assert message in ask("build_requirements()", "path")


@each_isolation
def test_tensorflows_cuda_packages_are_found(isolation, ask, users):
    pretend_to_install(packages_of(users), "nvidia-cuda-runtime-cu12", "12.5", "nvidia")
    assert ask("has_cuda_packages()", isolation) == "False"
    pretend_to_install(packages_of(users), "nvidia-cuda-nvcc-cu12", "12.5", "nvidia")
    assert ask("has_cuda_packages()", isolation) == "True"


@pytest.mark.parametrize(
    ("argument", "message"),
    [("2.19", "TensorFlow 2.19 is not one of 2.20"), ("--output=README.md", "cannot write into")],
)
def test_the_command_for_wheels_refuses_bad_arguments(argument, message):
    done = checks.run_python("-m", "tools.wheels", argument)
    assert done.returncode == 2 and message in done.stderr


@pytest.fixture
def source(tmp_path):
    """Enough of a clone to give the package's metadata."""
    folder = tmp_path / "clone"
    shutil.copytree(checks.ROOT / "build_support", folder / "build_support")
    for name in "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py":
        shutil.copy(checks.ROOT / name, folder)
    (folder / "tf_fused").mkdir()
    shutil.copy(tf_fused.__file__, folder / "tf_fused")
    return folder


@pytest.fixture
def with_installers(users):
    """Runs the user's Python, which has TensorFlow 2.20, a recent pip and `build`."""
    pretend_to_install(packages_of(users), "tensorflow-cpu", "2.20.1")
    install = "install", "--no-compile", "--target", packages_of(users), "pip==26.3.1", "build"
    checks.output_of("-m", "pip", *install)
    return lambda *x: checks.output_of(*x, python=users / "bin/python", cwd=users, PYTHONPATH="")


def planned_by_pip(run, source, *options):
    """The version that pip would install, and the TensorFlow that it needs. Nothing compiles."""
    report = run(
        "-m", "pip", "install", *options, "-q", "--dry-run", "--no-deps", "--report=-", source
    )
    metadata = json.loads(report)["install"][0]["metadata"]
    return metadata["version"], metadata["requires_dist"][0]


@pytest.mark.slow
@records_its_maker
def test_pip_finds_the_users_tensorflow_from_a_virtual_environment(with_installers, source):
    planned = planned_by_pip(with_installers, source, "--use-feature=venv-isolation")
    assert planned == (f"{tf_fused.__version__}+tf2.20.cpu", "tensorflow-cpu==2.20.*")


@pytest.mark.release
def test_an_sdist_names_no_tensorflow_and_keeps_its_version(with_installers, source):
    with_installers("-m", "build", "--sdist", source)
    sdist = source / f"dist/tf_fused-{tf_fused.__version__}.tar.gz"
    with tarfile.open(sdist) as archive:
        metadata = archive.extractfile(f"{Path(sdist.stem).stem}/PKG-INFO").read().decode()
    assert "Requires-Dist: tensorflow<2.23,>=2.20\n" in metadata
    planned = planned_by_pip(with_installers, sdist)
    assert planned == (tf_fused.__version__, "tensorflow-cpu==2.20.*")
