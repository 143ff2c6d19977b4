"""KerasHub's models with random weights, at the sizes that `training_steps.py` times."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.models.examples import Problem, Step, step_comparison

_VOCABULARY = 1000
_DECODER = {
    "vocabulary_size": _VOCABULARY,
    "num_layers": 2,
    "hidden_dim": 512,
    "num_query_heads": 8,
    "num_key_value_heads": 2,
    "intermediate_dim": 1408,
}
_DECODER_OPTIONS: dict[str, dict[str, Any]] = {
    "Llama3": {},
    "Mistral": {"sliding_window": 256},
    "Gemma": {
        # Gemma's counts the gate too.
        "intermediate_dim": 2 * 1408,
        "head_dim": 64,
        "attention_logit_soft_cap": 50,
        "final_logit_soft_cap": 30,
        "use_post_attention_norm": True,
        "use_post_ffw_norm": True,
        "use_sliding_window_attention": True,
        "sliding_window_size": 4096,
    },
}

# Whole language models with their real vocabularies.
DISTIL_GPT2 = {
    "vocabulary_size": 50_257,
    "num_layers": 6,
    "num_heads": 12,
    "hidden_dim": 768,
    "intermediate_dim": 3072,
    "dropout": 0,
}
WIDE_LLAMA3 = _DECODER | {"vocabulary_size": 128_256, "num_layers": 4}

# Mixtures of experts.
QWEN3_MOE = _DECODER | {"head_dim": 64, "num_experts": 32, "moe_intermediate_dim": 256, "top_k": 4}
MIXTRAL = _DECODER | {"num_experts": 8, "top_k": 2}


def _models() -> Any:
    return step_comparison.import_keras_hub().models


def _language_model(family: str, sizes: dict[str, Any] | None = None) -> keras.Model:
    task = getattr(_models(), f"{family}CausalLM")
    backbone = task.backbone_cls(**sizes or _DECODER | _DECODER_OPTIONS[family])
    return task(backbone=backbone, preprocessor=None)


def _tokens(
    batch: int, length: int, prefix: str = "", words: int = _VOCABULARY
) -> dict[str, tf.Tensor]:
    """With a padding mask that hides nothing, so that no tile is skipped for it."""
    return {
        f"{prefix}token_ids": keras.random.randint((batch, length), 1, words),
        f"{prefix}padding_mask": tf.ones((batch, length), tf.int32),
    }


def _regression(make: Callable[[], keras.Model], inputs: Any) -> Problem:
    stock, fused = step_comparison.stock_and_fused(make)
    results = tf.function(stock, autograph=False).get_concrete_function(inputs).structured_outputs
    targets = tf.nest.map_structure(lambda x: keras.random.normal(x.shape), results)
    return Problem(stock, fused, inputs, targets)


def decoder(family: str, length: int) -> Problem:
    inputs = _tokens(1, length)
    loss = functools.partial(keras.losses.sparse_categorical_crossentropy, from_logits=True)
    models = step_comparison.stock_and_fused(lambda: _language_model(family))
    return Problem(*models, inputs, tf.roll(inputs["token_ids"], -1, 1), loss)


def t5_small(batch: int, length: int) -> Problem:
    inputs = _tokens(batch, length, "encoder_") | _tokens(batch, length, "decoder_")
    return _regression(lambda: _models().T5Backbone(32_128, 6, 8, 512, 2048, 64), inputs)


def bert_base(batch: int, length: int) -> Problem:
    inputs = _tokens(batch, length) | {"segment_ids": tf.zeros((batch, length), tf.int32)}
    return _regression(lambda: _models().BertBackbone(30_522, 12, 12, 768, 3072), inputs)


def swin_tiny(batch: int) -> Problem:
    sizes = {"embed_dim": 96, "depths": (2, 2, 6, 2), "num_heads": (3, 6, 12, 24), "window_size": 7}
    return _regression(
        lambda: _models().SwinTransformerBackbone(image_shape=(224, 224, 3), **sizes),
        keras.random.normal((batch, 224, 224, 3)),
    )


@dataclasses.dataclass(frozen=True)
class Fitting:
    """`train_on_batch` of a task that is compiled with its defaults, and so has an accuracy."""

    family: str
    sizes: dict[str, Any]
    batch: int
    length: int
    # The share of the tokens, from the first on, that have weight 0, as a prompt has.
    prompt_share: float = 0.0

    def steps(self) -> dict[str, Step]:
        models = step_comparison.stock_and_fused(lambda: _language_model(self.family, self.sizes))
        inputs = _tokens(self.batch, self.length, words=self.sizes["vocabulary_size"])
        counts = np.arange(self.length) >= self.prompt_share * self.length
        weights = np.tile(counts, (self.batch, 1)).astype("float32")
        batch = inputs, tf.roll(inputs["token_ids"], -1, 1), weights

        def step_of(version: str) -> Step:
            # Two versions share each model and its optimizer's state, which are large.
            model = models[version.startswith("fused")]
            model.jit_compile = version.endswith("xla")
            model.make_train_function(force=True)
            function = model.train_function

            def train() -> tf.Tensor:
                model.train_function = function
                return tf.constant(model.train_on_batch(*batch, return_dict=True)["loss"])

            return Step(train)

        return {version: step_of(version) for version in step_comparison.VERSIONS.value}


@dataclasses.dataclass(frozen=True)
class Generation:
    """Greedy `generate`, which must give the same tokens in every version."""

    family: str
    prompt_length: int
    new_tokens: int
    sizes: dict[str, Any] | None = None

    def steps(self) -> dict[str, Step]:
        prompt = _tokens(1, self.prompt_length + self.new_tokens)
        prompt["padding_mask"] = tf.sequence_mask(
            [self.prompt_length], prompt["token_ids"].shape[1]
        )
        results: list[np.ndarray] = []

        def generate(model: keras.Model) -> tf.Tensor:
            tokens = model.generate(prompt, stop_token_ids=None)["token_ids"]
            results[1:] = [tokens]
            np.testing.assert_array_equal(tokens, results[0], "the versions' tokens differ")
            return tf.constant(tokens)

        steps = {}
        for version in step_comparison.VERSIONS.value:
            # Each version needs a model of its own, which keeps one compiled `generate`.
            keras.utils.set_random_seed(0)
            make = functools.partial(_language_model, self.family, self.sizes)
            models = step_comparison.stock_and_fused(make)
            model = models[version.startswith("fused")]
            model.compile(sampler="greedy", jit_compile=version.endswith("xla"))
            steps[version] = Step(generate, model)
        return steps
