"""The kinds of job that the benchmarks time, as plain data: sizes, inputs and least costs."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from typing import Any, ClassVar

import numpy as np

Shape = tuple[int, ...]

# Hides a key in every type, float16 included.
VERY_NEGATIVE = -3e4


@dataclasses.dataclass(frozen=True)
class Input:
    shape: Shape
    trained: bool = True
    # The standard deviation of its random values, unless `values` gives them.
    scale: float = 1.0
    values: np.ndarray | None = None
    # Whether its first axis is the batch axis of the result.
    batched: bool = False
    # Whether it stays float32 when the job is in a half type.
    always_float32: bool = False


def _given(values: np.ndarray, batched: bool = False) -> Input:
    return Input(values.shape, trained=False, values=values, batched=batched)


@dataclasses.dataclass(frozen=True)
class Cost:
    """The least that one direction must do."""

    flops: float = 0
    elements_moved: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.flops + other.flops, self.elements_moved + other.elements_moved)


def _shrunk(value: Any) -> Any:
    """Sizes that were equal stay so, and none overtakes another."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return dataclasses.replace(value, **{name: _shrunk(getattr(value, name)) for name in names})
    if isinstance(value, tuple):
        return tuple(map(_shrunk, value))
    return value.bit_length() if type(value) is int else value


@dataclasses.dataclass(frozen=True)
class Job:
    name: str

    def inputs(self) -> list[Input]:
        raise NotImplementedError

    def forward(self) -> Cost:
        raise NotImplementedError

    def backward(self) -> Cost:
        """That of a product: one more for each operand."""
        return self.forward() + self.forward()

    def tiny(self) -> Job:
        """The same job at sizes that the CUDA emulator can run."""
        return _shrunk(self)


@dataclasses.dataclass(frozen=True)
class Bias:
    shape: Shape
    # A mask in the form of a bias, which is not trained. It hides one key in ten.
    hides: bool = False


@dataclasses.dataclass(frozen=True)
class Attention(Job):
    """Its inputs are the query, the key, the value, the biases, and a mask if it is padded."""

    # The query's: [..., Lq, H, D].
    shape: Shape
    biases: tuple[Bias, ...] = ()
    keys: int | None = None
    # How many heads of the query share a key head.
    group: int = 1
    # The least length of a sequence, if they are padded.
    shortest: int | None = None
    causal: bool = False
    dropout_rate: float = 0.0

    seed: ClassVar = (1, 2)

    @property
    def key_shape(self) -> Shape:
        *leading, queries, heads, size = self.shape
        return (*leading, self.keys or queries, heads // self.group, size)

    @property
    def logits_shape(self) -> Shape:
        *leading, queries, heads, _ = self.shape
        return (*leading, heads, queries, self.keys or queries)

    def split(self, terms: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
        """The inputs after the value as the biases, and the mask or None."""
        return (terms[:-1], terms[-1]) if self.shortest else (terms, None)

    def inputs(self) -> list[Input]:
        operands = [Input(s, batched=True) for s in (self.shape, self.key_shape, self.key_shape)]
        masks = [_given(self._padding(), batched=True)] if self.shortest else []
        return [*operands, *map(self._bias_input, self.biases), *masks]

    def forward(self) -> Cost:
        """Each key and value moves once, however many heads share it. That bounds decoding."""
        return Cost(2 * self._product(), 2 * math.prod(self.shape) + 2 * math.prod(self.key_shape))

    def backward(self) -> Cost:
        return Cost(5 * self._product(), 2 * self.forward().elements_moved)

    def tiny(self) -> Job:
        small = _shrunk(self)
        heads = _shrunk(self.key_shape[-2]) * small.group
        return dataclasses.replace(small, shape=(*small.shape[:-2], heads, small.shape[-1]))

    def _padding(self) -> np.ndarray:
        *leading, keys, _, _ = self.key_shape
        lengths = np.random.default_rng(0).integers(self.shortest or keys, keys + 1, leading)
        return np.arange(keys) < lengths[..., None, None, None]

    def _bias_input(self, bias: Bias) -> Input:
        batched = len(bias.shape) == len(self.shape) and bias.shape[0] == self.shape[0]
        if not bias.hides:
            return Input(bias.shape, batched=batched)
        hidden = np.random.default_rng(0).random(bias.shape) < 0.1
        hidden[..., 0] = False
        return _given(np.where(hidden, VERY_NEGATIVE, 0).astype(np.float32), batched)

    def _product(self) -> float:
        queries = self.shape[-3]
        visible = ((queries + 1) / (2 * queries) if self.causal else 1) * self._padding().mean()
        return 2 * math.prod(self.logits_shape) * self.shape[-1] * visible


def _shuffled(kept: int, rows: int) -> Input:
    return _given(np.random.default_rng(rows).permutation(rows)[:kept])


@dataclasses.dataclass(frozen=True)
class Scatter(Job):
    """Adds to `kept` of the rows of `[rows, m, d]`."""

    kept: int
    rows: int
    m: int
    d: int
    scaled: bool = True

    alpha: ClassVar = 0.73

    def inputs(self) -> list[Input]:
        x, source = (Input((count, self.m, self.d)) for count in (self.rows, self.kept))
        return [x, _shuffled(self.kept, self.rows), source, *[Input((self.d,))] * self.scaled]

    def forward(self) -> Cost:
        return Cost(elements_moved=(2 * self.rows + self.kept) * self.m * self.d)

    def backward(self) -> Cost:
        return Cost(elements_moved=(2 + self.scaled) * self.kept * self.m * self.d)


@dataclasses.dataclass(frozen=True)
class Gather(Job):
    """Its inputs are the sources, and then their indices."""

    # Each is (kept rows, all rows, row size).
    sources: tuple[tuple[int, int, int], ...]

    def inputs(self) -> list[Input]:
        indices = [_shuffled(kept, rows) for kept, rows, _ in self.sources]
        return [Input((rows, size)) for _, rows, size in self.sources] + indices

    def forward(self) -> Cost:
        return Cost(elements_moved=sum(2 * kept * size for kept, _, size in self.sources))

    def backward(self) -> Cost:
        return Cost(elements_moved=sum((kept + rows) * size for kept, rows, size in self.sources))


@dataclasses.dataclass(frozen=True)
class QkvProjection(Job):
    """Heads first. Its inputs are the tokens, three kernels and three biases."""

    batch: int
    length: int
    channels: int
    heads: int
    size: int

    def inputs(self) -> list[Input]:
        x, width = Input((self.batch, self.length, self.channels)), self.heads * self.size
        kernel = Input((self.channels, width), scale=self.channels**-0.5)
        return [x, *[kernel] * 3, *[Input((width,))] * 3]

    def forward(self) -> Cost:
        tokens, width = self.batch * self.length, self.heads * self.size
        return Cost(6 * tokens * self.channels * width, tokens * (self.channels + 3 * width))


def labels_of(equation: str) -> list[str]:
    return list(dict.fromkeys(filter(str.isalpha, equation)))


@dataclasses.dataclass(frozen=True)
class Einsum(Job):
    equation: str
    # Of each label, in the order of their first appearance.
    sizes: Shape

    def inputs(self) -> list[Input]:
        a, b, result = self._shapes()
        # Keeps long sums within float16's range.
        scale = (math.prod(self.sizes) / math.prod(result)) ** -0.25
        return [Input(a, scale=scale), Input(b, scale=scale)]

    def forward(self) -> Cost:
        return Cost(2 * math.prod(self.sizes), sum(map(math.prod, self._shapes())))

    def _shapes(self) -> list[Shape]:
        sizes = dict(zip(labels_of(self.equation), self.sizes, strict=True))
        return [tuple(sizes[c] for c in term) for term in re.split(",|->", self.equation)]


@dataclasses.dataclass(frozen=True)
class BlockEinsum(Job):
    """`count` by `count` blocks of `size`, against `length` dense rows. Its baseline is dense."""

    # "a", "b" or "out".
    packed: str
    percent: int
    count: int
    size: int
    length: int

    equations: ClassVar = {"a": "rc,ct->rt", "b": "tr,rc->tc", "out": "rt,ct->rc"}

    @property
    def equation(self) -> str:
        return self.equations[self.packed]

    @functools.cached_property
    def block_mask(self) -> np.ndarray:
        order = np.random.default_rng(0).permutation(self.count**2).reshape(self.count, self.count)
        return order < self.count**2 * self.percent / 100

    def dense_inputs(self) -> list[Input]:
        sizes = {"r": self.count * self.size, "c": self.count * self.size, "t": self.length}
        terms = self.equation.split("->")[0].split(",")
        return [Input(tuple(sizes[c] for c in term), scale=0.2) for term in terms]

    def inputs(self) -> list[Input]:
        blocks = Input((int(self.block_mask.sum()), self.size, self.size), scale=0.2)
        pairs = zip("ab", self.dense_inputs(), strict=True)
        return [blocks if name == self.packed else dense for name, dense in pairs]

    def forward(self) -> Cost:
        kept = int(self.block_mask.sum()) * self.size**2
        return Cost(2 * kept * self.length, kept + 2 * self.count * self.size * self.length)


@dataclasses.dataclass(frozen=True)
class AdditiveScores(Job):
    """Its inputs are the query, the keys, the weight and the bias."""

    batch: int
    queries: int
    keys: int
    channels: int

    @property
    def operand_elements(self) -> int:
        return self.batch * (self.queries + self.keys) * self.channels

    @property
    def scores(self) -> int:
        return self.batch * self.queries * self.keys

    def inputs(self) -> list[Input]:
        return [
            Input((self.batch, self.queries, self.channels), batched=True),
            Input((self.batch, self.keys, self.channels), batched=True),
            Input((self.channels,), scale=self.channels**-0.5),
            Input((self.channels,)),
        ]

    def forward(self) -> Cost:
        """The cheapest route takes five multiply-add slots for each tanh, and eight going back."""
        return Cost(2 * 5 * self.scores * self.channels, self.operand_elements + self.scores)

    def backward(self) -> Cost:
        return Cost(2 * 8 * self.scores * self.channels, 2 * self.operand_elements + self.scores)


@dataclasses.dataclass(frozen=True)
class ExpertMatmul(Job):
    """Its inputs are one row for each token, the kernels and the index."""

    tokens: int
    choices: int
    experts: int
    channels: int
    outputs: int
    # Whether every token's first choice is the same expert.
    uneven: bool = False

    @functools.cached_property
    def index(self) -> np.ndarray:
        scores = np.random.default_rng(0).random((self.tokens, self.experts))
        scores[:, 0] -= self.uneven
        return scores.argsort()[:, : self.choices].copy()

    def inputs(self) -> list[Input]:
        kernels = Input((self.experts, self.channels, self.outputs), scale=self.channels**-0.5)
        return [Input((self.tokens, 1, self.channels)), kernels, _given(self.index)]

    def forward(self) -> Cost:
        """Only the kernels of the chosen experts move."""
        kernel, slots = self.channels * self.outputs, self.index.size
        rows = self.tokens * self.channels + slots * self.outputs
        return Cost(2 * slots * kernel, rows + len(np.unique(self.index)) * kernel)


def _affine_map(inputs: int, outputs: int) -> Input:
    """A matrix whose last row is the bias."""
    return Input((inputs + 1, outputs), scale=inputs**-0.5, always_float32=True)


def _mostly_visible(*shape: int) -> Input:
    return _given(np.random.default_rng(0).random(shape) < 0.95)


@dataclasses.dataclass(frozen=True)
class TriangleMultiplication(Job):
    """Its inputs are the pairs, the projections, the output's map and a mask."""

    residues: int
    channels: int
    hidden: int
    incoming: bool = False

    def inputs(self) -> list[Input]:
        return [
            Input((self.residues, self.residues, self.channels)),
            _affine_map(self.channels, 4 * self.hidden + self.channels),
            _affine_map(self.hidden, self.channels),
            _mostly_visible(self.residues, self.residues),
        ]

    def forward(self) -> Cost:
        pairs, maps = self.residues**2, self.channels * (5 * self.hidden + self.channels)
        return Cost(2 * pairs * (maps + self.residues * self.hidden), 2 * pairs * self.channels)


@dataclasses.dataclass(frozen=True)
class OuterProductMean(Job):
    """Its inputs are the alignment, the projections, the output's map and a mask."""

    sequences: int
    residues: int
    channels: int
    hidden: int
    outputs: int

    def inputs(self) -> list[Input]:
        return [
            Input((self.sequences, self.residues, self.channels)),
            _affine_map(self.channels, 2 * self.hidden),
            _affine_map(self.hidden**2, self.outputs),
            _mostly_visible(self.sequences, self.residues),
        ]

    def forward(self) -> Cost:
        tokens, pairs = self.sequences * self.residues, self.residues**2
        sides = tokens * self.channels * 2 * self.hidden
        products = pairs * self.hidden**2 * (self.sequences + self.outputs)
        return Cost(2 * (sides + products), tokens * self.channels + pairs * self.outputs)
