"""Ways to write which of `S` keys each of `L` queries sees, as a boolean `[L, S]`.

The types here are spelled `tf.float32` and so on, so a mask is the same in exact arithmetic.
"""

import sys

import numpy as np

_POSITION_TYPES = {"int32": 6, "int64": 8, "float32": 2, "float64": 1, "float16": 1}
_POSITION_TYPES |= {"bfloat16": 1, "int8": 1, "int16": 0.5, "uint8": 1, "uint32": 1, "uint64": 0.5}
_HUGE = {
    "int32": [2**31 - 1, 2**30],
    "int64": [2**62, sys.maxsize, 2**53 + 1, 2**32 + 1],
    "float32": [1e30, 2**24],
    "float64": [1e300, 2**62],
}


def from_positions(p, may_sum):
    dtype = p.weighted(_POSITION_TYPES)
    i, j = p.name("i"), p.name("j")
    for name, length, index in ((i, "L", "[:, None]"), (j, "S", p.pick("", "[None, :]"))):
        ways = [f"tf.cast(tf.range({length}), tf.{dtype})"] * 2
        if dtype in _HUGE and may_sum:
            ways.append(f"tf.cumsum(tf.ones([{length}], tf.{dtype}))")
        p.write(f"    {name} = {p.pick(*ways)}{index}")

    def bound():
        if dtype in _HUGE and p.chance(0.5):
            return p.pick(*_HUGE[dtype])
        least = 0 if dtype.startswith("u") else -2
        return p.random.randint(least, 4) + (0.5 if "float" in dtype and p.chance(0.3) else 0)

    below = bound() if dtype.startswith("u") else -bound()
    near = p.random.randint(0, 3)
    return p.weighted(
        {
            p.pick(f"({j} <= {i})", f"({i} >= {j})", f"~({j} > {i})", f"({j} < {i})"): 3,
            f"({j} <= {i} + tf.cast(S - L, tf.{dtype}))": 1,
            f"({j} - {i} {p.pick('<', '<=', '>', '>=')} {bound()})": 1,
            f"(({j} - {i} >= {below}) & ({j} - {i} <= {bound()}))": 6,
            f"(({j} <= {i}) & ({i} - {j} < {bound()}))": 1,
            f"(tf.abs({j} - {i}) < {bound()})": 0 if dtype.startswith("u") else 2,
            # These only look like bands.
            f"(({j} <= {i}) | ({j} < {near}))": 0.5,
            f"({j} + {i} >= {near})": 0.3,
            f"({j} * 2 <= {i} + {near})": 0.3,
        }
    )


def from_band_part(p):
    lower = p.pick("-1", "-1", "0", "tf.minimum(2, L)")
    upper = p.pick("0", "0", "-1", "tf.minimum(1, S)")
    dtype = p.pick("bool", "float32", "int32")
    band = f"tf.linalg.band_part(tf.ones([L, S], tf.{dtype}), {lower}, {upper})"
    return band if dtype == "bool" else p.pick(f"tf.cast({band}, tf.bool)", f"({band} > 0)")


def from_a_constant(p, longest):
    size = longest + 3
    table = np.tri(size, k=p.pick(0, 0, -1, 1), dtype=bool)
    flaws = p.pick(0, 0, 3)
    for _ in range(flaws):
        table[p.random.randrange(longest), p.random.randrange(longest)] ^= True
    dtype = p.pick("bool", "float32", "uint8")
    about = f"a triangle with {flaws} flaws"
    name = p.add_input(p.name("table"), table, dtype, role="constant", about=about)
    start = p.pick(0, 0, 2)
    return f"tf.cast(tf.constant({name})[{start} : {start} + L, :S], tf.bool)"
