"""What a release states about itself, and which Keras it accepts."""

import re

import checks
import keras
import pytest

import tf_fused
from tf_fused.base._keras_support import require_supported_keras

USE_AN_OLD_KERAS = """
import keras
keras.__version__ = "3.14.1"
import tf_fused
model = keras.Sequential([keras.Input((2,)), keras.layers.Identity()])
print(float(tf_fused.einsum("i,i", [1.0, 2.0], [3.0, 4.0])))
print(tf_fused.fuse(model.call)(keras.ops.ones((1, 2))).numpy())
for use in "tf_fused.layers", "tf_fused.fuse(model)", "tf_fused.fuse(model.train_step)":
    try:
        exec(use)
    except ImportError as error:
        print(error)
"""


def test_the_changelog_begins_with_this_version():
    changelog = (checks.ROOT / "CHANGELOG.md").read_text()
    assert re.findall(r"^## (\d\S*)", changelog, re.MULTILINE)[0] == tf_fused.__version__


def test_versions_of_keras_are_compared_as_numbers(monkeypatch):
    for version in "3.15.0", "3.100.0.dev2027010100", "4.0.0rc1":
        monkeypatch.setattr(keras, "__version__", version)
        require_supported_keras()
    for version in "3.14.1", "3.9.2", "2.15.0":
        monkeypatch.setattr(keras, "__version__", version)
        with pytest.raises(ImportError, match=f"but Keras {version} is installed"):
            require_supported_keras()


@pytest.mark.slow
def test_beside_an_old_keras_the_ops_work_and_the_layers_say_why_not():
    dot, ones, *errors = checks.output_of("-c", USE_AN_OLD_KERAS).splitlines()
    assert (dot, ones) == ("11.0", "[[1. 1.]]")
    assert len(errors) == 3
    assert all("need Keras 3.15 or later, but Keras 3.14.1 is installed" in x for x in errors)
