"""The Keras examples, the benchmark of training steps and the Keras page of the docs all run."""

import csv
import os
import re

import checks
import keras
import pytest
import tensorflow as tf

SUPPORTED_KERAS = ("3.15.1", "3.16.0")
# The newest that KerasHub 0.32 imports with, and what it needs beyond this project's examples.
KERAS_HUB = (
    "keras==3.15.1",
    "keras-hub==0.32.0",
    "kagglehub==1.0.3",
    "kagglesdk==0.1.28",
    "regex",
    "tokenizers<1",
    "tensorflow-text=={}.{}.*".format(*tf.__version__.split(".")),
)
# The last transformers that has TensorFlow models, and what it needs beyond the examples.
TRANSFORMERS = (
    "tf_keras=={}.{}.*".format(*tf.__version__.split(".")),
    "transformers==4.57.*",
    "huggingface_hub<1",
    "regex",
    "tokenizers==0.22.*",
)
LAYER_TESTS = ["tests/layers", "tests/frontends/test_keras3.py"]


def with_packages(folder, *packages):
    """The environment in which these packages hide the installed ones."""
    # Most of their modules are never imported, and compiling them all takes long.
    flags = "--no-deps", "--no-compile", "--target", folder
    checks.output_of("-m", "pip", "install", *flags, *packages)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def example(name, *flags, versions=("fused",), **options):
    program = checks.ROOT / f"examples/{name}.py"
    timing = f"--versions={','.join(versions)}", "--rounds=1"
    output = checks.output_of(program, *timing, *flags, **options)
    assert set(re.findall(r"(\w+) +\d+ ms +\d+ MB", output)) == set(versions)
    return output


@pytest.mark.parametrize("name", ["docs/fuse.md", "docs/keras.md"])
def test_the_code_in_the_docs_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (checks.ROOT / name).read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert blocks
    names = {}
    for block in blocks:
        exec(block, names)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [("evoformer_block", ["--sequences=5", "--residues=9"]), ("vit_block", ["--batch=3"])],
)
def test_a_block_has_the_outputs_and_gradients_of_the_stock_one(name, flags, tmp_path):
    output = example(name, *flags, cwd=tmp_path)
    assert "outputs: match" in output
    assert "gradients: match" in output


@pytest.mark.release
def test_the_gnmt_model_learns_to_rewrite_dates(tmp_path):
    output = example("gnmt_dates", "--max_steps=600", versions=("stock", "fused"), cwd=tmp_path)
    assert re.search(r"^solved: .* -> \d{4}-\d\d-\d\d$", output, re.MULTILINE)
    assert "logits: match" in output
    assert (tmp_path / "alignment.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.release
def test_the_mixture_of_experts_learns_a_text(tmp_path):
    program = checks.ROOT / "examples/mixture_of_experts.py"
    output = checks.output_of(program, "--steps=60", "--heads=2", "--length=32", cwd=tmp_path)
    losses = list(map(float, re.findall(r"held out ([\d.]+)", output)))
    # The letters' frequencies alone would give 3.2.
    assert losses[0] > 4 and losses[-1] < 2.9
    assert (tmp_path / "experts.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def keras_hub(tmp_path_factory):
    return with_packages(tmp_path_factory.mktemp("packages"), *KERAS_HUB)


@pytest.mark.slow
def test_keras_hubs_families_are_fused_throughout_and_unchanged(keras_hub):
    families = checks.output_of("tests/fusion/families.py", **keras_hub)
    assert len(re.findall(r"fused (\d+) of \1,", families)) == 31
    assert families.count("generates the same tokens") == 6


@pytest.mark.parametrize(
    ("flags", "cases"),
    [
        pytest.param([], 10, marks=pytest.mark.slow, id="some"),
        pytest.param(["--all"], 40, marks=pytest.mark.release, id="all"),
    ],
)
def test_keras_hubs_language_models_train_alike_with_their_heads_fused(flags, cases, keras_hub):
    output = checks.output_of("tests/fusion/language_models.py", *flags, **keras_hub)
    assert output.count("accuracy") == cases


@pytest.mark.parametrize(
    ("flags", "cases"),
    [
        pytest.param(["--few"], 5, marks=pytest.mark.slow, id="some"),
        pytest.param([], 60, marks=pytest.mark.release, id="all"),
    ],
)
def test_keras_hubs_mixtures_of_experts_are_fused_and_unchanged(flags, cases, keras_hub):
    output = checks.output_of("tests/fusion/mixtures.py", *flags, **keras_hub)
    assert output.count("products fused") == cases


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param("not release", marks=pytest.mark.slow),
        pytest.param("release", marks=pytest.mark.release),
    ],
)
def test_models_of_keras_2_and_transformers_are_fused_and_unchanged(chosen, tmp_path):
    files = [f"tests/frontends/check_{name}.py" for name in ("keras2", "transformers")]
    # A later huggingface_hub, hidden here, announces a plugin that the older one lacks.
    environment = with_packages(tmp_path, *TRANSFORMERS) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    checks.output_of(
        "-m", "pytest", "-q", "-p", "xdist", "-n0", "-m", chosen, *files, **environment
    )


@pytest.mark.release
def test_pretrained_models_predict_generate_and_train_as_before(keras_hub, tmp_path):
    flags = "--length=32", "--fine_tune=3", "--gpt2=hf://distilbert/distilgpt2"
    output = example("keras_hub_models", *flags, cwd=tmp_path, **keras_hub)
    assert re.findall(r"in (\d+) of \1 layers", output) == ["12", "6"]
    assert output.count("predictions: match") == 2
    assert "greedy generations: match" in output
    assert "losses: match" in output


@pytest.mark.slow
def test_the_first_example_and_the_readmes_opening(keras_hub, tmp_path):
    first = checks.ROOT / "examples/fuse_pretrained.py"
    output = checks.output_of(first, "--batch=1", "--length=512", cwd=tmp_path, **keras_hub)
    assert output.count(" yes") == 6 and "outputs: match" in output
    before, after = map(int, re.findall(r"(?:before|after) +\d+ ms +(\d+) MB", output))
    assert after < 0.8 * before
    opening = re.search(r"```python\n(.*?)```", (checks.ROOT / "README.md").read_text(), re.DOTALL)
    assert checks.output_of("-c", opening[1], cwd=tmp_path, **keras_hub).count(" yes") == 6


@pytest.mark.release
@pytest.mark.parametrize("version", [x for x in SUPPORTED_KERAS if x != keras.__version__])
def test_the_layers_under_another_version_of_keras(version, tmp_path):
    environment = with_packages(tmp_path, f"keras=={version}")
    in_use = checks.output_of("-c", "import keras; print(keras.__version__)", **environment)
    assert in_use.strip() == version
    # All but the two longest runs of `fit`.
    chosen = "-m", "slow or not slow", "-k", "not loss_curve and not short_last_batch"
    checks.output_of("-m", "pytest", "-q", "-n0", *chosen, *LAYER_TESTS, **environment)


@pytest.mark.slow
def test_the_benchmark_of_training_steps_fills_its_table(tmp_path):
    flags = "--workloads=short_16_single", "--versions=stock,fused", "--rounds=1", "--csv=out.csv"
    output = checks.output_of(checks.ROOT / "benchmarks/training_steps.py", *flags, cwd=tmp_path)
    assert re.search(r"against stock: \d+\.\d\d of 0\.97", output)
    with open(tmp_path / "out.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["contender"] for row in rows] == ["stock", "fused"]
    assert all(float(row[name]) > 0 for row in rows for name in ("both_ms", "peak_mb"))
