"""Fuses KerasHub's pretrained BERT and GPT-2, and compares them with the stock models.

The weights come from Hugging Face (about 1 GB on the first run).
"""

from __future__ import annotations

import functools
from pydoc_data.topics import topics

import keras
import numpy as np
import step_comparison
import tensorflow as tf
from absl import app, flags, logging

import tf_fused

keras_hub = step_comparison.import_keras_hub()

_MODELS = flags.DEFINE_list("models", "bert,gpt2", "Which of the two to run.")
_BERT = flags.DEFINE_string("bert", "hf://google-bert/bert-base-uncased", "A preset or a folder.")
_GPT2 = flags.DEFINE_string("gpt2", "hf://openai-community/gpt2", "A preset or a folder.")
_LENGTH = flags.DEFINE_integer("length", 512, "Tokens in each input.", 16, 512)
_FINE_TUNE = flags.DEFINE_integer(
    "fine_tune", 0, "Steps for which both GPT-2s train, to compare their losses.", lower_bound=0
)

_PASSAGE = (
    "The harbour froze early that year, and the ferries stayed tied to the quay until March. "
    "Nobody in the village could remember a colder winter, although the baker said that his "
    "grandfather had once walked across the ice to the mainland to buy flour. "
)
# One fills the input, and the other leaves some padding.
_TEXTS = [12 * _PASSAGE, 9 * _PASSAGE]
_PROMPTS = ["The harbour froze early that year, and", "Bees tell each other"]


def _is_fused_throughout(backbone: keras.Model, inputs: dict[str, tf.Tensor]) -> bool:
    graph = tf.function(backbone, autograph=False).get_concrete_function(inputs).graph
    count = sum(op.type == "TfFusedAttention" for op in graph.get_operations())
    print(f"fused attention in {count} of {backbone.num_layers} layers", flush=True)
    return count == backbone.num_layers


def _bert() -> bool:
    stock, fused = (keras_hub.models.BertBackbone.from_preset(_BERT.value) for _ in range(2))
    tf_fused.fuse(fused)
    preprocess = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
        _BERT.value, sequence_length=_LENGTH.value
    )
    inputs = preprocess([_TEXTS[0], _PROMPTS[0]])
    expected = stock(inputs)
    verdicts = [
        _is_fused_throughout(fused, inputs),
        step_comparison.print_match(
            "predictions", expected, tf.function(fused, autograph=False)(inputs)
        ),
    ]
    batch = preprocess(_TEXTS)
    step_comparison.Problem(stock, fused, batch, expected).print_times_and_memory()
    return all(verdicts)


def _fine_tuning_losses(model: keras.Model) -> np.ndarray:
    """On excerpts of Python's own help texts, and without dropout, whose draws would differ."""
    for layer in model._flatten_layers():
        if isinstance(layer, keras.layers.Dropout):
            layer.rate = 0.0
    text, size = " ".join(" ".join(topics.values()).split()), 8 * _LENGTH.value
    excerpts = [text[i * size % (len(text) - size) :][:size] for i in range(_FINE_TUNE.value)]
    model.compile(keras.optimizers.Adam(5e-5))
    losses = []
    for excerpt in excerpts:
        model.reset_metrics()
        batch = model.preprocessor([excerpt], sequence_length=_LENGTH.value)
        losses.append(keras.Model.train_on_batch(model, *batch, return_dict=True)["loss"])
    return np.array(losses)


def _fine_tuning_agrees(stock: keras.Model, fused: keras.Model) -> bool:
    expected, actual = map(_fine_tuning_losses, (stock, fused))
    for step in sorted({*range(0, len(actual), 20), len(actual) - 1}):
        print(f"  step {step + 1}: loss {expected[step]:.5f} stock, {actual[step]:.5f} fused")
    return step_comparison.print_match("losses", expected, actual)


def _has_a_fused_head(model: keras.Model) -> bool:
    batch = model.preprocessor(_TEXTS[:1], sequence_length=_LENGTH.value)
    report = tf_fused.fusion_report(model.train_step, batch)
    is_fused = any(site.fused for site in report if site.kind == "cross_entropy")
    print(f"the head trains {'without its logits' if is_fused else 'in STOCK ops'}", flush=True)
    return is_fused


def _gpt2() -> bool:
    stock, fused = (keras_hub.models.GPT2CausalLM.from_preset(_GPT2.value) for _ in range(2))
    tf_fused.fuse(fused)
    inputs, next_tokens, _ = stock.preprocessor(_TEXTS, sequence_length=_LENGTH.value)
    verdicts = [
        _is_fused_throughout(fused.backbone, inputs),
        step_comparison.print_match(
            "predictions", stock(inputs), tf.function(fused, autograph=False)(inputs)
        ),
    ]
    generations = []
    for model in stock, fused:
        model.compile(sampler="greedy")
        generations.append(model.generate(_PROMPTS, max_length=32))
    verdicts.append(generations[0] == generations[1])
    print(f"greedy generations: {'match' if verdicts[-1] else 'MISMATCH'}")
    print(*(f"  {text!r}" for text in generations[1]), sep="\n", flush=True)
    if _FINE_TUNE.value:
        verdicts += [_fine_tuning_agrees(stock, fused), _has_a_fused_head(fused)]
    loss = functools.partial(keras.losses.sparse_categorical_crossentropy, from_logits=True)
    step_comparison.Problem(stock, fused, inputs, next_tokens, loss).print_times_and_memory()
    return all(verdicts)


def main(_: list[str]) -> int:
    # Keeps download chatter out of the report.
    logging.set_verbosity(logging.WARNING)
    runs = {"bert": _bert, "gpt2": _gpt2}
    if not _MODELS.value or not set(_MODELS.value) <= set(runs):
        raise app.UsageError(f"--models must be among {', '.join(runs)}")
    verdicts = []
    for name in _MODELS.value:
        print(f"== {flags.FLAGS[name].value}", flush=True)
        verdicts.append(runs[name]())
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    step_comparison.run(main)
