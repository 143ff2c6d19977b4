"""The rows of the op table as calls of the core's ops, and their comparison with the oracles."""

import dataclasses
import functools
from collections.abc import Callable

import device
import numpy as np
import oracles
import plain
from device import Array


@dataclasses.dataclass(frozen=True)
class Case:
    shapes: list
    # From the float inputs to the results, and a function from their upstream gradients and the
    # positions to skip to the gradient op's outputs.
    forward: Callable
    oracle: Callable
    plain: Callable | None = None
    scales: tuple = ()
    float32_inputs: tuple = ()


def from_row(row):
    return globals()[row.kind](*row.arguments, **row.options)


def with_gradient(op, arguments):
    """For an op whose gradient op takes its arguments, `upstream`, and perhaps its outputs."""
    outputs = device.run(op, arguments)
    saved = dict(zip(("output", "statistics"), outputs, strict=False))

    def backward(upstreams, skip):
        return device.run(op + "Grad", {**arguments, **saved, "upstream": upstreams[0]}, skip)

    return outputs[:1], backward


def attention(query, key=None, biases=(), value_size=None, float32_biases=False, **options):
    key = key or query
    value = (*key[:-1], key[-1] if value_size is None else value_size)

    def forward(q, k, v, *biases):
        tensors = ("mask", "query_offset", "seed")
        given = {name: Array.of(x) if name in tensors else x for name, x in options.items()}
        operands = {"query": q, "key": k, "value": v, "biases": list(biases)}
        return with_gradient("Attention", {**operands, **given})

    return Case(
        [query, key, value, *biases],
        forward,
        functools.partial(oracles.attention, **options),
        functools.partial(plain.attention, **options),
        float32_inputs=tuple(range(3, 3 + len(biases))) if float32_biases else (),
    )


def qkv_projection(
    x, heads, form="matrix", biased=(True,) * 3, heads_first=False, with_residual=False
):
    heads = [heads] * 3 if isinstance(heads[0], int) else heads
    features = {
        "matrix": [(count * size,) for count, size in heads],
        "keras": heads,
        "packed": [(3 * heads[0][0] * heads[0][1],)],
    }[form]
    count = len(features)
    owners = [i for i in range(count) if biased[i]]

    def forward(x, *parameters):
        arguments = {
            "x": x,
            "kernels": list(parameters[:count]),
            "biases": list(parameters[count:]),
            "bias_owners": owners,
            "num_heads": 0 if form == "keras" else heads[0][0],
            "heads_first": heads_first,
        }

        def backward(upstreams, skip):
            named = dict(zip(("dquery", "dkey", "dvalue", "dresidual"), upstreams, strict=False))
            return device.run("QkvProjectionGrad", {**arguments, **named}, skip)

        return device.run("QkvProjection", arguments) + [x] * with_residual, backward

    def oracle(x, *parameters):
        biases = dict(zip(owners, parameters[count:], strict=True))
        given = parameters[:count], [biases.get(i) for i in range(count)]
        return oracles.qkv_projection(x, *given, heads, heads_first, with_residual)

    kernels = [(x[-1], *shape) for shape in features]
    return Case([x, *kernels, *(features[i] for i in owners)], forward, oracle)


def einsum(equation, *shapes):
    """The op takes two operands, so a lone one is multiplied by a scalar."""
    if len(shapes) == 1:
        equation, shapes = equation.replace("->", ",->"), (*shapes, ())
    return Case(
        list(shapes),
        lambda a, b: with_gradient("Einsum", {"a": a, "b": b, "equation": equation}),
        functools.partial(oracles.einsum, equation),
    )


def layout_arguments(layout):
    mask, size = layout
    return {"block_mask": Array.of(mask), "block_size": size, "num_blocks": int(mask.sum())}


def packed_shape(shape, layout):
    return (*shape[:-2], int(layout.block_mask.sum()), layout.block_size, layout.block_size)


def block_einsum(equation, a, b, packed, layout):
    def forward(a, b):
        options = {"equation": equation, "packed": ("a", "b", "out").index(packed)}
        return with_gradient("BlockEinsum", {"a": a, "b": b, **options, **layout_arguments(layout)})

    return Case(
        [packed_shape(x, layout) if name == packed else x for name, x in (("a", a), ("b", b))],
        forward,
        functools.partial(oracles.block_einsum, equation, packed, *layout),
    )


def block_method(name, leading, layout):
    dense = (*leading, *(layout.block_size * n for n in layout.block_mask.shape))

    def forward(x):
        arguments = layout_arguments(layout)
        if name == "softmax":
            return with_gradient("BlockSoftmax", {"blocks": x, **arguments})
        copies = [
            lambda x: device.run("BlockPack", {"dense": x, **arguments}),
            lambda x: device.run("BlockUnpack", {"blocks": x, **arguments}),
        ]
        copy, undo = copies if name == "pack" else reversed(copies)
        return copy(x), lambda upstreams, skip: undo(*upstreams)

    return Case(
        [dense if name == "pack" else packed_shape(dense, layout)],
        forward,
        functools.partial(getattr(oracles, f"block_{name}"), *layout),
    )


def scaled_index_add(shape, index, scaled=True, alpha=0.73):
    index = np.asarray(index, np.int64)

    def forward(x, source, *scaling):
        arguments = {"input": x, "index": Array.of(index), "alpha": Array.of(alpha, "float32")}
        results, backward = with_gradient(
            "ScaledIndexAdd", {**arguments, "source": source, "scaling": list(scaling)}
        )
        # The first input's gradient is the upstream one, which the op does not return.
        return results, lambda up, skip: [*up, *backward(up, [i - 1 for i in skip if i])]

    def oracle(x, source, scaling=None):
        return oracles.scaled_index_add(x, index, source, scaling, alpha)

    return Case([shape, (len(index), *shape[1:]), *[shape[-1:]] * scaled], forward, oracle)


def index_select_cat(shapes, indices):
    indices = [np.asarray(index, np.int64) for index in indices]

    def forward(*sources):
        arguments = {
            "sources": list(sources),
            "source_shapes": [Array(x.dtype.name, (0, *x.shape)) for x in sources],
            "indices": [Array.of(x, ("int32", "int64")[i % 2]) for i, x in enumerate(indices)],
        }
        return with_gradient("IndexSelectCat", arguments)

    return Case(list(shapes), forward, lambda *x: oracles.index_select_cat(x, indices))


def additive_scores(leading, queries, keys, channels, biased=True, scale=1.0):
    def forward(query, keys, weight, *bias):
        arguments = {"query": query, "keys": keys, "weight": weight, "bias": list(bias)}
        return with_gradient("AdditiveScores", arguments)

    shapes = [(*leading, queries, channels), (*leading, keys, channels), (channels,)]
    return Case(
        shapes + [(channels,)] * biased,
        forward,
        oracles.additive_scores,
        plain.additive_scores,
        scales=(scale, scale, 1, scale),
    )


def random_inputs(case):
    return [
        np.random.default_rng(i).standard_normal(shape) * (case.scales[i] if case.scales else 1)
        for i, shape in enumerate(case.shapes)
    ]


def input_types(case, dtype):
    return ["float32" if i in case.float32_inputs else dtype for i in range(len(case.shapes))]


def evaluate(case, dtype, inputs, upstreams=None, skip=()):
    """The results and then the gradients. Upstream gradients default to ones."""
    results, backward = case.forward(*map(Array.of, inputs, input_types(case, dtype)))
    upstreams = upstreams or [np.ones(result.shape) for result in results]
    gradients = backward([Array.of(x, dtype) for x in upstreams], skip)
    return [None if x is None else x.values() for x in results + gradients]


def assert_matches_oracle(case, dtype, inputs=None, skip=()):
    """By the rule of checks.py. An op with no plain version gets only its rounding steps."""
    inputs = list(map(device.rounded, inputs or random_inputs(case), input_types(case, dtype)))
    results, backward = case.oracle(*inputs)
    upstreams = [
        device.rounded(np.random.default_rng(100 + i).standard_normal(x.shape), dtype)
        for i, x in enumerate(results)
    ]
    exact = results + backward(*upstreams)
    actual = evaluate(case, dtype, inputs, upstreams, skip)
    sizes = [np.abs(x).max(initial=0) for x in exact]

    @functools.cache
    def plain_version():
        return case.plain(lambda x: device.rounded(x, dtype), *upstreams, *inputs)

    for i, (tensor, expected) in enumerate(zip(actual, exact, strict=True)):
        if i - len(results) in skip:
            continue
        assert tensor.shape == expected.shape
        cancels = sizes[i] <= 1e-12 * max(sizes) or (expected.size == 1 and i >= len(results))
        step = device.ROUNDING[dtype] * (max(sizes) if cancels else sizes[i])
        error = np.abs(tensor - expected).max(initial=0)
        bound = (32 if dtype == "float32" else 1) * step
        if not error <= bound and case.plain:
            bound = 2 * np.abs(plain_version()[i] - expected).max() + step
        assert error <= bound < np.inf, f"tensor {i} of the results and gradients is wrong"
