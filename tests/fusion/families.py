"""Fuses a tiny random backbone of each KerasHub family. It needs the `keras-hub` extra.

Prints one line for each, and fails if any changes or keeps a stock softmax.
"""

import gc
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "support"))

import keras
import numpy as np
import routes
import tensorflow as tf
from keras_hub import models
from keras_hub.src.models.stable_diffusion_3.mmdit import MMDiT

import tf_fused

LENGTH, IMAGE = 12, {"image_shape": (16, 16, 3)}
SIZES = {"num_layers": 2, "hidden_dim": 16, "intermediate_dim": 32}
TEXT = {"vocabulary_size": 20, "num_heads": 4, **SIZES}
GROUPED = {"vocabulary_size": 20, "num_query_heads": 4, "num_key_value_heads": 2, **SIZES}
VISION = {"patch_size": 4, "num_heads": 4, **SIZES, **IMAGE}
EXPERTS = {"num_experts": 2, "top_k": 2, "sliding_window": 4}
WINDOWED = {"head_dim": 4, "use_sliding_window_attention": True, "sliding_window_size": 4}

FAMILIES = {
    "BERT": (models.BertBackbone, TEXT),
    "RoBERTa": (models.RobertaBackbone, TEXT),
    "DistilBERT": (models.DistilBertBackbone, TEXT),
    "DeBERTa v3": (models.DebertaV3Backbone, TEXT | {"max_sequence_length": 16, "bucket_size": 8}),
    "GPT-2": (models.GPT2Backbone, TEXT),
    "OPT": (models.OPTBackbone, TEXT),
    "BART": (models.BartBackbone, TEXT),
    "T5": (models.T5Backbone, TEXT),
    "Whisper": (models.WhisperBackbone, TEXT | {"num_mels": 8}),
    "ViT": (
        models.ViTBackbone,
        {k: x for k, x in VISION.items() if k != "intermediate_dim"} | {"mlp_dim": 32},
    ),
    "CLIP text": (
        models.CLIPTextEncoder,
        TEXT | {"embedding_dim": 16, "max_sequence_length": LENGTH},
    ),
    "CLIP vision": (models.CLIPVisionEncoder, VISION),
    "SigLIP vision": (models.SigLIPVisionEncoder, VISION),
    "DINOv2": (models.DINOV2Backbone, VISION | {"position_embedding_shape": (16, 16)}),
    "Swin": (
        models.SwinTransformerBackbone,
        {
            "image_shape": (32, 32, 3),
            "embed_dim": 8,
            "depths": (2,),
            "num_heads": (2,),
            "window_size": 4,
        },
    ),
    "Llama 3": (models.Llama3Backbone, GROUPED),
    "Mistral": (models.MistralBackbone, GROUPED | {"sliding_window": 4}),
    "Mixtral": (models.MixtralBackbone, GROUPED | EXPERTS),
    "Gemma": (models.GemmaBackbone, GROUPED | {"head_dim": 4}),
    "Gemma 2": (models.GemmaBackbone, GROUPED | WINDOWED | {"attention_logit_soft_cap": 2}),
    "Gemma 3": (models.Gemma3Backbone, GROUPED | WINDOWED | {"image_size": None}),
    "Qwen 2": (models.QwenBackbone, GROUPED),
    "Qwen 3": (models.Qwen3Backbone, GROUPED | {"head_dim": 4}),
    "Phi-3": (models.Phi3Backbone, GROUPED),
    "Falcon": (
        models.FalconBackbone,
        {"vocabulary_size": 20, "num_attention_heads": 4, **SIZES},
    ),
    "BLOOM": (models.BloomBackbone, TEXT),
    "GPT-NeoX": (models.GPTNeoXBackbone, TEXT | {"hidden_dim": 32}),
    "gpt-oss": (models.GptOssBackbone, GROUPED | EXPERTS),
    "ESM": (models.ESMBackbone, TEXT),
    "SAM ViTDet": (
        models.ViTDetBackbone,
        {
            "hidden_size": 16,
            "global_attention_layer_indices": [1],
            "num_output_channels": 4,
            "window_size": 2,
        }
        | {k: x for k, x in VISION.items() if k != "hidden_dim"},
    ),
    "SD3 MMDiT": (
        MMDiT,
        {"patch_size": 2, "hidden_dim": 16, "num_layers": 2, "num_heads": 4, "position_size": 8}
        | {"latent_shape": (8, 8, 4), "context_shape": (None, 8), "pooled_projection_shape": (8,)},
    ),
}


# Their causal masks must need no tensor.
BY_POSITION = ("GPT-2", "Llama 3", "Mistral", "Qwen 2", "Phi-3", "Falcon", "BLOOM", "GPT-NeoX")
# One for each way of attending to a cache.
GENERATING = ("GPT-2", "Llama 3", "Mistral", "Gemma 2", "BLOOM", "gpt-oss")


def input_like(spec, random):
    """The first sequence is padded on the left, so that some queries see no key."""
    shape = [2, *(size or LENGTH for size in spec.shape[1:])]
    if "mask" in spec.name:
        values = np.stack([np.arange(LENGTH) >= 3, np.arange(LENGTH) < 9])
    else:
        values = (
            random.integers(2, size=shape) if "int" in spec.dtype else random.normal(size=shape)
        )
    return tf.cast(values, spec.dtype)


def results_and_gradients(model, inputs):
    """Also the types of the ops that they depend on."""

    def step(inputs):
        with tf.GradientTape() as tape:
            results = tf.nest.flatten(model(inputs))
            loss = sum(
                tf.reduce_sum(x * tf.random.stateless_normal(tf.shape(x), [1, 2])) for x in results
            )
        gradients = tape.gradient(loss, model.trainable_variables)
        return results + [tf.convert_to_tensor(x) for x in gradients if x is not None]

    specs = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), model.input)
    traced = tf.function(step, autograph=False).get_concrete_function(specs)
    live, pending = set(), [x.op for x in traced.graph.outputs]
    while pending:
        if (op := pending.pop()) not in live:
            live.add(op)
            pending += [x.op for x in op.inputs]
    return traced(inputs), live


def check(family):
    kind, options = FAMILIES[family]
    model, random = kind(**options), np.random.default_rng(0)
    for weight in model.trainable_variables:
        weight.assign_add(0.2 * random.normal(size=weight.shape))
    inputs = tf.nest.map_structure(lambda x: input_like(x, random), model.input)
    expected, before = results_and_gradients(model, inputs)
    actual, after = results_and_gradients(tf_fused.fuse(model), inputs)
    # A gradient that cancels is measured against the largest.
    floor = 1e-2 * max(np.abs(x).max() for x in expected)
    pairs = zip(actual, expected, strict=True)
    error = np.max([np.abs(a - e).max() / max(np.abs(e).max(), floor) for a, e in pairs])
    sites, left = (
        sum(op.type == "Softmax" and op.outputs[0].shape.rank > 2 for op in ops)
        for ops in (before, after)
    )
    banded = sum(op.type == "TfFusedAttention" and op.get_attr("causal") for op in after)
    print(f"{family}: fused {sites - left} of {sites}, {banded} by position, error {error:.0e}")
    # Losing a band changes no value, but stores a mask of all pairs.
    keeps_bands = family not in BY_POSITION or banded == sites
    return sites and not left and keeps_bands and error < 1e-4


def generates_the_same(family):
    kind, options = FAMILIES[family]
    model = getattr(models, kind.__name__.replace("Backbone", "CausalLM"))(
        backbone=kind(**options), preprocessor=None
    )
    random = np.random.default_rng(0)
    for weight in model.trainable_variables:
        weight.assign_add(random.normal(size=weight.shape))
    prompt = {
        "token_ids": random.integers(20, size=(2, LENGTH)),
        "padding_mask": np.arange(LENGTH) < [[3], [5]],
    }
    model.compile(sampler="greedy", jit_compile=True)
    expected = model.generate(prompt, stop_token_ids=None)["token_ids"]
    with routes.recorded() as taken:
        actual = tf_fused.fuse(model).generate(prompt, stop_token_ids=None)["token_ids"]
    is_same = np.array_equal(actual, expected) and len(np.unique(expected[:, 5:])) > 1
    print(f"{family}: generates {'the same' if is_same else 'OTHER'} tokens, by {sorted(taken)}")
    return is_same and taken


if __name__ == "__main__":
    # Tracing makes many objects, and few of them are garbage.
    gc.set_threshold(50_000)
    keras.utils.set_random_seed(0)
    chosen = sys.argv[1:] or FAMILIES
    failed = [family for family in chosen if not check(family)]
    failed += [
        family for family in GENERATING if family in chosen and not generates_the_same(family)
    ]
    sys.exit(f"failed: {failed}" if failed else 0)
