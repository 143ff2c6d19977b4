"""What the multi-head stand-ins serve without a mask of all pairs."""

import keras
import layer_checks
import numpy as np
import pytest
import tensorflow as tf
from layer_checks import assert_close, random, random_mask, results_and_gradients

import tf_fused

SIZES = {"MultiHeadAttention": (2, 4), "GroupQueryAttention": (4, 4, 2)}
IDS = np.array([[0, 0, 0, 1, 1, 1, 1], [4, 4, 2, 2, 4, 3, 3]])
X = random(2, 7, 8)

every_kind = pytest.mark.parametrize("kind", SIZES)


def built(layer):
    layer(X, X)
    return layer_checks.randomize(layer)


def pair(kind, **options):
    return [built(getattr(x.layers, kind)(*SIZES[kind], **options)) for x in (keras, tf_fused)]


@every_kind
def test_no_tensor_of_all_pairs_is_made(kind):
    _, layer = pair(kind, sliding_window=9)
    ids = np.arange(101)[None] // 30

    def call(x):
        return layer(x, x, value_mask=ids < 3, use_causal_mask=True, segment_ids=ids)

    graph = tf.function(call).get_concrete_function(tf.TensorSpec([1, 101, 8])).graph
    shapes = [x.shape for op in graph.get_operations() for x in op.outputs if x.shape.rank]
    assert max(shape.as_list().count(101) for shape in shapes) == 1


@every_kind
@pytest.mark.parametrize("scores", [False, True], ids=["fused", "with scores"])
@pytest.mark.parametrize("ids", [IDS, IDS[0], (IDS[:, :5], IDS)], ids=["batch", "shared", "pair"])
def test_segment_ids_are_a_mask_of_equal_ids(kind, ids, scores):
    stock, fused = pair(kind, sliding_window=3)
    query_ids, key_ids = ids if isinstance(ids, tuple) else (ids, ids)
    length = query_ids.shape[-1]
    mask = random_mask(2, length, 7) | np.eye(length, 7, dtype=bool)
    same = mask & (query_ids[..., None] == key_ids[..., None, :])

    def call(**options):
        return lambda layer, x: layer(x[:, :length], x, return_attention_scores=scores, **options)

    assert_close(
        results_and_gradients(call(attention_mask=mask, segment_ids=ids), fused, [X]),
        results_and_gradients(call(attention_mask=same), stock, [X]),
    )


@every_kind
def test_a_model_with_segment_ids_saves_and_loads(kind, tmp_path):
    x, ids = keras.Input([None, 8]), keras.Input([None], dtype="int32")
    layer = getattr(tf_fused.layers, kind)(*SIZES[kind])
    model = keras.Model([x, ids], layer(x, x, segment_ids=ids))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    expected = layer(X, X, attention_mask=IDS[..., None] == IDS[:, None])
    assert_close(loaded.predict([X, IDS], verbose=0), expected)


def test_a_subclass_keeps_a_window_of_its_own():
    def every_other_key(self, query, value=None):
        return np.broadcast_to(np.arange(7) % 2 == 0, (1, 7, 7))

    members = {"_compute_sliding_window_mask": every_other_key}
    stock, fused = (
        built(type("Dilated", (x.layers.MultiHeadAttention,), members)(2, 4, sliding_window=2))
        for x in (keras, tf_fused)
    )
    assert_close(fused(X, X), stock(X, X))


def test_segment_ids_need_sequences():
    with pytest.raises(ValueError, match="segment_ids needs sequences"):
        tf_fused.layers.MultiHeadAttention(2, 4)(X[None], X[None], segment_ids=IDS)


@pytest.mark.parametrize("ids", [IDS[:, :1], IDS[:, None]], ids=["short", "deep"])
def test_bad_ids_are_refused_beside_scores_too(ids):
    with pytest.raises(ValueError, match="segment_ids has shape"):
        tf_fused.layers.MultiHeadAttention(2, 4)(
            X, X, segment_ids=ids, return_attention_scores=True
        )
