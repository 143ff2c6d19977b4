"""`fuse` on tiny random TensorFlow models of `transformers`, which needs `tf_keras` too.

tests/integration/test_keras_programs.py installs both, and runs the tests marked `release` apart.
"""

import contextlib
import copy
import re

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import transformers as hf
from fusion_checks import assert_same, live_ops
from test_functions import on_the_kernel

import tf_fused
from tf_fused.frontends import _transformers

# No token ends a sequence, so that `generate` always takes all its steps.
TOKENS = {"vocab_size": 24, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 16, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
BOTH = {"d_model": 16, "dropout": 0, "decoder_start_token_id": 1, **TOKENS}
for side in ("encoder", "decoder"):
    BOTH |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
WHISPER = {"num_mel_bins": 4, "max_source_positions": 6, "begin_suppress_tokens": None}

# Each family's class, configuration and number of sites.
FAMILIES = {
    "bert": (hf.TFBertForSequenceClassification, hf.BertConfig(**ENCODER, **TOKENS), 1),
    "vit": (hf.TFViTForImageClassification, hf.ViTConfig(image_size=8, patch_size=2, **ENCODER), 1),
    "gpt2": (hf.TFGPT2LMHeadModel, hf.GPT2Config(**GPT2, **TOKENS), 2),
    "t5": (
        hf.TFT5ForConditionalGeneration,
        hf.T5Config(decoder_start_token_id=0, **T5, **TOKENS),
        3,
    ),
    "bart": (hf.TFBartForConditionalGeneration, hf.BartConfig(forced_eos_token_id=None, **BOTH), 3),
    "whisper": (hf.TFWhisperForConditionalGeneration, hf.WhisperConfig(**WHISPER, **BOTH), 3),
}


def each(families, *, often):
    """All but the families that are tested `often` wait for a release."""
    cases = [pytest.param(x, marks=() if x in often else pytest.mark.release) for x in families]
    return pytest.mark.parametrize("family", cases)


def stock(family, **changes):
    kind, config, _ = FAMILIES[family]
    config = copy.deepcopy(config)
    config.update(changes)
    model, random = kind(config), np.random.default_rng(0)
    model.build_in_name_scope()
    for weight in model.weights:
        is_scale = weight.shape.rank == 1 and re.search("gamma|layer_norm/weight", weight.name)
        # With large biases or embeddings, one token would repeat whatever attention does.
        spread = 0.1 if weight.shape.rank == 1 or weight.shape[0] == TOKENS["vocab_size"] else 0.5
        weight.assign(spread * random.normal(size=weight.shape) + bool(is_scale))
    return model


def prompt(family, batch=2, length=7):
    """Text is padded: on the left for GPT-2, so that some queries see no key."""
    random = np.random.default_rng([batch, length])
    if family == "vit":
        return {"pixel_values": np.float32(random.normal(size=(batch, 3, 8, 8)))}
    if family == "whisper":
        return {"input_features": np.float32(random.normal(size=(batch, 4, 12)))}
    mask = np.int32(np.arange(length) < np.maximum(length - 2 * np.arange(batch)[:, None], 1))
    mask = mask[:, ::-1] if family == "gpt2" else mask
    ids = random.integers(2, 24, (batch, length), np.int32) * mask
    return {"input_ids": ids, "attention_mask": mask}


def examples(family):
    inputs, text = prompt(family), prompt("gpt2")["input_ids"]
    if family in ("bert", "vit"):
        return inputs, np.int32([0, 1])
    decoded = {} if family == "gpt2" else {"decoder_input_ids": text[::-1]}
    return inputs | decoded, text


def attention_ops(graph):
    """The numbers of fused and of stock sites that are live."""
    ops = live_ops(graph)
    fused = sum(op.type == "TfFusedAttention" for op in ops)
    left = sum(op.type == "Softmax" and op.outputs[0].shape.rank != 2 for op in ops)
    return fused, left


@pytest.fixture(autouse=True)
def no_warning(caplog):
    yield
    records = caplog.get_records("call")
    # AutoGraph warns of pytest's own handler when a model logs, with or without `fuse`.
    of_autograph = [x for x in records if "AutoGraph" in x.message and "Handler" not in x.message]
    assert not [x.message for x in of_autograph]
    # These models return their logits beside their loss, so their heads rightly stay stock.
    ours = [x.message.splitlines() for x in records if x.name == "tf_fused"]
    for title, _, *sites in ours:
        assert title == "fuse left these sites stock:"
        assert all(" cross_entropy " in site for site in sites), sites


@each(FAMILIES, often=("bert", "gpt2"))
def test_fit_and_predict_are_fused_throughout_and_unchanged(family):
    def losses(model):
        model.compile(tf_keras.optimizers.SGD(0.05))
        return model.fit(inputs, labels, epochs=3, shuffle=False, verbose=0).history["loss"]

    (inputs, labels), model, sites = examples(family), stock(family), FAMILIES[family][2]
    weights, logits = model.get_weights(), model(inputs).logits
    expected = losses(model)
    model.set_weights(weights)
    assert tf_fused.fuse(model) is model
    assert_same([on_the_kernel(model.predict, inputs, verbose=0).logits], [logits], 1e-4)
    predict = model.predict_function
    assert_same(on_the_kernel(losses, model), expected, 1e-4)
    assert expected[-1] < expected[0]
    for function in (predict, model.train_function):
        traces = function._list_all_concrete_functions()
        assert {attention_ops(x.graph) for x in traces} == {(sites, 0)}


@pytest.mark.release
@pytest.mark.parametrize("family", FAMILIES)
def test_the_report_names_every_site_and_dropout_is_fused(family):
    rates = ("attention_probs_dropout_prob", "attn_pdrop", "dropout_rate", "attention_dropout")
    model = stock(family, **dict.fromkeys(rates, 0.1))
    inputs = tf.nest.map_structure(tf.constant, examples(family)[0])
    report = tf_fused.fusion_report(model, inputs, training=True)
    assert [entry.fused for entry in report] == [True] * FAMILIES[family][2], report


@contextlib.contextmanager
def counting_traces(monkeypatch):
    """Gives the graphs in which `generate`'s calls were traced."""
    graphs, trace = [], tf.__internal__.function.Function.get_concrete_function

    def recording(*args, **kwargs):
        traced = trace(*args, **kwargs)
        graphs.extend({traced.graph} - {*graphs})
        return traced

    with monkeypatch.context() as patch:
        patch.setattr(tf.__internal__.function.Function, "get_concrete_function", recording)
        yield graphs


def generated(model, inputs, **options):
    """The tokens, and the scores that chose them."""
    options = {
        "max_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_scores": True,
    } | options
    tf.random.set_seed(0)
    result = model.generate(**inputs, **options)
    return [result.sequences, *result.scores]


@each(_transformers.FAMILIES, often=("gpt2", "bart"))
def test_eager_generate_runs_the_kernels_in_a_few_traces(family, monkeypatch):
    model, prompts = stock(family), [prompt(family), prompt(family, 3, 5), prompt(family, 1, 9)]
    expected = [generated(model, x) for x in prompts]
    tf_fused.fuse(tf_fused.fuse(model))
    with counting_traces(monkeypatch) as graphs:
        for inputs, results in zip(prompts, expected, strict=True):
            assert_same(on_the_kernel(generated, model, inputs), results, 1e-4)
    # The first step of T5 and Whisper attends to a single key, which is not worth fusing.
    first = (1, 1) if family in ("t5", "whisper") else (2, 0)
    encoder = [] if family == "gpt2" else [(1, 0)]
    assert list(map(attention_ops, graphs)) == [*encoder, first, (2, 0)]


@pytest.mark.release
@pytest.mark.parametrize("family", _transformers.FAMILIES)
def test_eager_generate_keeps_its_other_modes(family):
    ways = [
        (prompt(family), {"num_beams": 2}),
        (prompt(family), {"do_sample": True}),
        (prompt(family), {"use_cache": False}),
        (prompt(family), {"penalty_alpha": 0.6, "top_k": 2}),
        (prompt(family, 1, 1), {}),
    ]
    model = stock(family)
    expected = [generated(model, x, **options) for x, options in ways]
    tf_fused.fuse(model)
    for (inputs, options), results in zip(ways, expected, strict=True):
        actual = on_the_kernel(generated, model, inputs, **options)
        # Sampling gives the tokens that it rules out a score of minus infinity.
        assert_same(*([np.maximum(x, -100) for x in xs] for xs in (actual, results)), 1e-4)


@pytest.mark.release
@pytest.mark.parametrize("family", _transformers.FAMILIES)
@pytest.mark.parametrize("xla", [False, True])
def test_generate_in_a_tf_function_gives_the_same_tokens(family, xla):
    model, inputs = stock(family), prompt(family)
    expected = model.generate(**inputs, max_new_tokens=4)
    generate = tf.function(tf_fused.fuse(model).generate, jit_compile=xla)
    assert len(np.unique(expected[:, -4:])) > 1
    np.testing.assert_array_equal(on_the_kernel(generate, **inputs, max_new_tokens=4), expected)


@pytest.mark.release
def test_eager_generate_follows_changes_to_the_model(monkeypatch):
    def halve_the_heads_output(model):
        projection = model.transformer.h[0].attn.c_proj
        projection.weight = tf.Variable(projection.weight / 2)

    def stop_scaling(model):
        model.transformer.h[0].attn.scale = False

    model, fused, inputs = stock("gpt2"), tf_fused.fuse(stock("gpt2")), prompt("gpt2")
    fused.compile("sgd", lambda labels, logits: tf.reduce_mean(logits))
    fused.train_on_batch(*examples("gpt2"))
    fused.set_weights(model.get_weights())
    generated(fused, inputs)
    for change in (halve_the_heads_output, stop_scaling):
        change(model), change(fused)
        assert_same(on_the_kernel(generated, fused, inputs), generated(model, inputs), 1e-4)
    with counting_traces(monkeypatch) as graphs:
        with tf_fused.backend("reference"):
            generated(fused, inputs)
        seen = []
        fused.transformer.h[0].mlp.act = lambda x: seen.append(x.numpy()) or x
        generated(fused, inputs)
    assert len(seen) == 4 and not graphs


def test_it_saves_and_copies_as_stock(tmp_path):
    model, inputs = stock("gpt2"), prompt("gpt2")
    tf_fused.fuse(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.config.architectures == ["GPT2LMHeadModel"]
    assert_same([loaded(inputs).logits], [model(inputs).logits])
    unbuilt = tf_fused.fuse(type(model)(model.config))
    assert not {"call", "generate"} & vars(copy.deepcopy(unbuilt)).keys()


@pytest.mark.release
@pytest.mark.parametrize("exported_on", ["native", "reference"])
def test_save_pretrained_exports_the_ops_of_its_backend(exported_on, tmp_path):
    model, inputs = tf_fused.fuse(stock("bert")), prompt("bert")
    inputs["token_type_ids"] = 0 * inputs["input_ids"]
    with tf_fused.backend(exported_on):
        model.save_pretrained(tmp_path, saved_model=True)
    folder = tmp_path / "saved_model/1"
    assert (b"TfFused" in (folder / "saved_model.pb").read_bytes()) == (exported_on == "native")
    loaded = tf.saved_model.load(folder)
    assert_same([loaded.signatures["serving_default"](**inputs)["logits"]], [model(inputs).logits])
