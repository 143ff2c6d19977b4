"""Runs KerasHub's mixtures of experts, tiny and random, stock and fused. It needs `keras-hub`.

Prints one line for each check, and fails if a block stays stock, or anything changes. Arguments
choose families, or with `--few` one case of each.
"""

import functools
import gc
import itertools
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras_hub import models

import tf_fused

WORDS, BATCH, PROMPT, LENGTH, LAYERS = 24, 8, 3, 8, 2
SIZES = {
    "vocabulary_size": WORDS,
    "num_layers": LAYERS,
    "hidden_dim": 16,
    "intermediate_dim": 12,
    "num_query_heads": 2,
    "num_key_value_heads": 1,
    "num_experts": 6,
}
QWEN = SIZES | {"top_k": 2, "moe_intermediate_dim": 10, "router_aux_loss_coefficient": 0.1}
FAMILIES = {
    "Mixtral": SIZES | {"top_k": 2, "router_aux_loss_coef": 0.1},
    "QwenMoe": QWEN | {"shared_expert_intermediate_dim": 8},
    "Qwen3Moe": QWEN | {"head_dim": 8, "norm_top_k_prob": True},
    # Each head has one sink. The error of only two numbers would be a matter of luck.
    "GptOss": SIZES | {"top_k": 2, "head_dim": 8, "num_query_heads": 8},
    "Gemma4": SIZES
    | {"image_size": None, "head_dim": 8, "enable_moe_block": True}
    | {"num_experts_per_token": 2, "expert_intermediate_dim": 10},
}


def widen_auxiliary_losses():
    """KerasHub's own formula raises in bfloat16, fused or not. So it is given float32 logits."""
    for name in ("mixtral", "qwen_moe", "qwen3_moe"):
        module = sys.modules[f"keras_hub.src.models.{name}.{name}_decoder"]

        def loss(router_logits, formula=module.compute_load_balancing_loss, **options):
            return formula(tf.cast(router_logits, tf.float32), **options)

        module.compute_load_balancing_loss = loss


def make(family, policy, xla, layers):
    keras.config.set_dtype_policy(policy)
    keras.utils.set_random_seed(0)
    kind, random = getattr(models, f"{family}CausalLM"), np.random.default_rng(0)
    backbone = kind.backbone_cls(**FAMILIES[family] | {"num_layers": layers})
    model = kind(backbone=backbone, preprocessor=None)
    # Initial weights would give all experts nearly the same share, or in Gemma 4 the result 0.
    for weight in model.trainable_variables:
        weight.assign_add(0.3 * random.standard_normal(weight.shape))
    model.compile(keras.optimizers.SGD(1.0), jit_compile=xla, sampler="greedy")
    return model


def inputs_for(model, tokens):
    inputs = {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}
    if "position_ids" in model.input:
        inputs["position_ids"] = np.tile(np.arange(LENGTH, dtype="int32"), [len(tokens), 1])
    return inputs


@functools.cache
def clear_texts(family, layers):
    """Prompts with their greedy continuations, in which no two experts or words nearly tie.

    In bfloat16 a near tie falls either way, in the stock model too, and changes all that follows.
    """
    model, random = make(family, "float32", False, layers), np.random.default_rng(1)
    texts = random.integers(WORDS, size=(256 * BATCH, LENGTH), dtype="int32")
    for i in range(PROMPT, LENGTH):
        with mock.patch.object(keras.ops, "top_k", wraps=keras.ops.top_k) as top_k:
            logits = model(inputs_for(model, texts))[:, PROMPT - 1 : -1]
        texts[:, i] = np.argmax(logits[:, i - PROMPT], -1)
    margins = [margins_of(logits, 1), *(margins_of(x.args[0], 2) for x in top_k.call_args_list)]
    assert len(margins) == 1 + layers
    narrowest = np.hstack([x.reshape(len(texts), -1) for x in margins]).min(1)
    texts = texts[np.argsort(-narrowest)]
    # The clearest of all may well go on alike.
    distinct = np.unique(texts[:, PROMPT:], return_index=True, axis=0)[1]
    return texts[np.sort(distinct)[:BATCH]]


def margins_of(scores, chosen):
    """The lead of the last one that is chosen over the next, as a share of the mean lead."""
    leads = np.diff(np.sort(scores))[..., -chosen]
    return leads / leads.mean()


def outputs(model, texts):
    """The logits, and the auxiliary losses."""

    @tf.function(jit_compile=model.jit_compile, autograph=False)
    def call(inputs):
        logits = model(inputs, training=True)
        return {"logits": logits} | {f"auxiliary loss {i}": x for i, x in enumerate(model.losses)}

    inputs = inputs_for(model, texts)
    return call(inputs), call.get_concrete_function(inputs)


def fit(model, texts):
    """The loss, and each weight's move, which is its gradient."""
    before = [x.numpy() for x in model.trainable_variables]
    labels = np.random.default_rng(2).integers(WORDS, size=texts.shape, dtype="int32")
    loss = model.fit(inputs_for(model, texts), labels, shuffle=False, verbose=0).history["loss"]
    moves = [x - y.numpy() for x, y in zip(before, model.trainable_variables, strict=True)]
    (traced,) = traces_of(model.train_function)
    return {"loss": loss} | {f"gradient {i}": x for i, x in enumerate(moves)}, traced


def generate(model, texts):
    is_given = np.arange(LENGTH) < PROMPT + np.arange(BATCH)[:, None] % 2
    prompt = {"token_ids": texts * is_given, "padding_mask": is_given}
    tokens = model.generate(prompt, stop_token_ids=None)["token_ids"]
    assert np.array_equal(tokens, texts)
    (traced,) = traces_of(model.generate_function)
    return {"tokens": tokens}, traced


def traces_of(function):
    """Keras may have wrapped the `tf.function` in a plain one."""
    cells = getattr(function, "__closure__", None) or ()
    found = [function, *(x.cell_contents for x in cells)]
    (function,) = [x for x in found if hasattr(x, "_list_all_concrete_functions")]
    return function._list_all_concrete_functions()[-1:]


def products_in(traced):
    """How many products with experts' kernels run: ours, and stock ones."""
    graph, ours, stock = traced.graph.as_graph_def(), 0, 0
    functions = {x.signature.name: x for x in graph.library.function}
    bodies = [(graph.node, [x.name for x in traced.graph.outputs])]
    for nodes, roots in bodies:
        nodes, live = {x.name: x for x in nodes}, set()
        roots += [x.name for x in nodes.values() if x.op.startswith(("Assign", "Stateful"))]
        while roots:
            name = roots.pop().lstrip("^").split(":")[0]
            if name in nodes and name not in live:
                live.add(name)
                roots += nodes[name].input
        for node in map(nodes.get, live):
            ours += node.op == "TfFusedExpertMatmul"
            stock += node.op == "Einsum" and "expert" in node.name
            for called in (functions[x.func.name] for x in node.attr.values() if x.func.name):
                roots = [*called.ret.values(), *called.control_ret.values()]
                bodies.append((called.node_def, roots))
    return ours, stock


def errors(outcome, exact):
    """A gradient that cancels is measured against the largest."""
    outcome, exact = ({k: np.float64(x) for k, x in y.items()} for y in (outcome, exact))
    floor = 1e-3 * max(map(np.linalg.norm, exact.values()))
    scales = {k: max(np.linalg.norm(x), floor) for k, x in exact.items()}
    return np.array([np.linalg.norm(outcome[k] - x) / scales[k] for k, x in exact.items()])


@functools.cache
def in_stock_ops(family, policy, xla, run, layers):
    """The outcome, and how many products with experts' kernels it took."""
    texts = clear_texts(family, layers)
    outcome, traced = run(make(family, policy, xla, layers), texts)
    return outcome, products_in(traced)[1]


def check(family, policy, xla, run, layers=LAYERS):
    expected, dense = in_stock_ops(family, policy, xla, run, layers)
    texts = clear_texts(family, layers)
    actual, after = run(tf_fused.fuse(make(family, policy, xla, layers)), texts)
    exact, rounding = expected, 1e-4
    if policy != "float32" and run is not generate:
        exact, rounding = in_stock_ops(family, "float32", False, run, layers)[0], 2**-7
    ours, theirs = errors(actual, exact), errors(expected, exact)
    fused, left = products_in(after)
    print(
        f"{family} {policy} {'xla ' * xla}{run.__name__}: {fused} products fused, "
        f"{left} of {dense} stock left, error {ours.max():.0e}, stock {theirs.max():.0e}"
    )
    is_same = actual.keys() == expected.keys() and all(ours <= 2 * theirs + rounding)
    return is_same and fused >= 2 * layers and dense and not left


EVERY_CASE = list(
    itertools.product(
        FAMILIES, ["float32", "mixed_bfloat16"], [False, True], [outputs, fit, generate]
    )
)
FEW_CASES = [
    ("Mixtral", "float32", False, fit, 1),
    ("QwenMoe", "float32", False, outputs, 1),
    ("Qwen3Moe", "float32", True, generate, 1),
    ("GptOss", "mixed_bfloat16", False, fit, 1),
    ("Gemma4", "float32", False, outputs, 1),
]

if __name__ == "__main__":
    # Tracing makes many objects, and few of them are garbage.
    gc.set_threshold(50_000)
    widen_auxiliary_losses()
    chosen = sys.argv[1:] or FAMILIES
    cases = FEW_CASES if "--few" in chosen else [x for x in EVERY_CASE if x[0] in chosen]
    with tf_fused.backend("native"):
        failed = [x for x in cases if not check(*x)]
    sys.exit(f"failed: {failed}" if failed else 0)
