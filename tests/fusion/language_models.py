"""Trains tiny random language models of KerasHub, stock and fused. It needs the `keras-hub` extra.

Prints one line for each case, and fails if its head stays stock, or its training changes.
With `--all` it runs every combination, and evaluates too. Other arguments choose tasks.
"""

import gc
import itertools
import sys

import keras
import numpy as np
import tensorflow as tf
from keras_hub import models

import tf_fused

WORDS, BATCH, LENGTH = 24, 4, 8
SIZES = {"vocabulary_size": WORDS, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}
GROUPED = SIZES | {"num_query_heads": 2, "num_key_value_heads": 1}
GEMMA_2 = {
    "attention_logit_soft_cap": 5,
    "final_logit_soft_cap": 3,
    "use_post_attention_norm": True,
    "use_post_ffw_norm": True,
    "use_sliding_window_attention": True,
    "sliding_window_size": 4,
}
FAMILIES = {
    "GPT2CausalLM": SIZES | {"num_heads": 2, "dropout": 0},
    "Llama3CausalLM": GROUPED,
    "GemmaCausalLM": GROUPED | GEMMA_2 | {"head_dim": 8},
    "Qwen3CausalLM": GROUPED | {"head_dim": 8},
    "BertMaskedLM": SIZES | {"num_heads": 2, "dropout": 0},
}
# A task, its dtype policy, and its options. Each runs in both types, with and without XLA.
CASES = [
    ("GPT2CausalLM", "float32", "xla"),
    ("GPT2CausalLM", "mixed_bfloat16", "lora"),
    ("Llama3CausalLM", "float32", "lora"),
    ("Llama3CausalLM", "mixed_bfloat16", "xla"),
    ("GemmaCausalLM", "float32", ""),
    ("GemmaCausalLM", "mixed_bfloat16", "xla lora"),
    ("Qwen3CausalLM", "float32", "xla lora"),
    ("Qwen3CausalLM", "mixed_bfloat16", ""),
    ("BertMaskedLM", "float32", ""),
    ("BertMaskedLM", "mixed_bfloat16", "xla"),
]
ALL_CASES = list(
    itertools.product(
        FAMILIES, ["float32", "mixed_bfloat16"], ["test", "test xla", "test lora", "test xla lora"]
    )
)


def make(task, policy, options):
    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(0)
    kind = getattr(models, task)
    backbone = kind.backbone_cls(**FAMILIES[task])
    if "lora" in options:
        backbone.enable_lora(2)
    model, random = kind(backbone=backbone, preprocessor=None), np.random.default_rng(0)
    # Initial weights give nearly equal logits, and so the same loss whatever the head does.
    model.set_weights([x + 0.3 * random.standard_normal(x.shape) for x in model.get_weights()])
    model.compile(keras.optimizers.SGD(0.02), jit_compile="xla" in options)
    return model


def batch_for(model):
    random = np.random.default_rng(1)
    tokens, labels = random.integers(WORDS, size=(2, BATCH, LENGTH), dtype="int32")
    inputs = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    if "mask_positions" in model.input:
        inputs |= {"segment_ids": 0 * tokens, "mask_positions": tokens[:, :5] % LENGTH}
        labels = labels[:, :5]
    # Half of the tokens are predicted rightly. In a mixed type, BERT's head runs only in a trace.
    logits = tf.function(model, autograph=False)(inputs)
    labels[::2] = np.argmax(np.float32(logits), -1)[::2]
    return inputs, labels, np.float32(random.integers(3, size=labels.shape))


def outcome(model, batch, options):
    """The losses, the accuracies, and how far each weight has moved."""
    before = model.get_weights()
    steps = [model.train_on_batch] * 2 + [model.test_on_batch] * ("test" in options)
    losses, accuracies = np.transpose([step(*batch) for step in steps])
    moves = [(x - y).ravel() for x, y in zip(model.get_weights(), before, strict=True)]
    return losses, accuracies, np.concatenate(moves)


def check(task, policy, options):
    stock, fused = make(task, policy, options), tf_fused.fuse(make(task, policy, options))
    batch = batch_for(stock)
    expected, actual = outcome(stock, batch, options), outcome(fused, batch, options)
    exact, rounding = expected, [1e-5] * 3
    if policy != "float32":
        exact = outcome(make(task, "float32", options.replace("xla", "")), batch, options)
        # Rounding may change the prediction of one token, whose weight is at most 2.
        rounding = [2**-8, 2 / batch[2].sum() / exact[1].mean(), 2**-8]
    ours, theirs = (
        np.array([np.linalg.norm(x - y) / np.linalg.norm(y) for x, y in zip(z, exact, strict=True)])
        for z in (actual, expected)
    )
    print(f"{task} {policy} {options}: errors of loss, accuracy, update {ours}, stock {theirs}")
    specs = keras.tree.map_structure(lambda x: keras.Input(x.shape[1:], dtype=x.dtype), batch)
    for step in [fused.train_step] + [fused.test_step] * ("test" in options):
        report = tf_fused.fusion_report(step, specs)
        if [x.fused for x in report if x.kind == "cross_entropy"] != [True]:
            print(report)
            return False
    return all(ours <= 2 * theirs + rounding)


if __name__ == "__main__":
    # Tracing makes many objects, and few of them are garbage.
    gc.set_threshold(50_000)
    np.set_printoptions(formatter={"float": "{:.0e}".format})
    cases = ALL_CASES if "--all" in sys.argv else CASES
    tasks = [x for x in sys.argv[1:] if x != "--all"] or FAMILIES
    with tf_fused.backend("native"):
        failed = [x for x in cases if x[0] in tasks and not check(*x)]
    sys.exit(f"failed: {failed}" if failed else 0)
