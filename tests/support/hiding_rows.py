"""Drawn rows of attention with finite hiding, for the CPU's sweep and the CUDA checks."""

import numpy as np
import row_makers

# (batch, queries, heads, key heads, keys): several strips, bands and blocks; decoding; split keys.
SIZES = [
    (2, 7, 2, 1, 9),
    (2, 70, 2, 2, 150),
    (1, 330, 2, 1, 450),
    (2, 1, 4, 2, 1100),
    (1, 13, 1, 1, 1300),
]


def drawn(seed, sizes=SIZES):
    """Most have ordinary rows beside rows that see no key, or only faint ones."""
    random = np.random.default_rng(seed)
    batch, queries, heads, key_heads, keys = sizes[seed % len(sizes)]
    logits = (batch, heads, queries, keys)

    def sometimes(chance=0.3):
        return bool(random.random() < chance)

    def broadcasting():
        return tuple(size if sometimes(0.6) else 1 for size in logits)

    def flags():
        """Scattered, or a run at the start; and then none in some rows."""
        shape = broadcasting()
        start = random.integers(0, keys, (*shape[:-1], 1))
        chosen = random.random(shape) < 0.6 if sometimes() else np.arange(shape[-1]) >= start
        return chosen & (random.random(start.shape) < 0.85)

    options = {"mask": flags()} if sometimes(0.6) else {}
    if sometimes(0.5):
        options |= {"causal": True, "query_offset": random.integers(-9, keys, batch).tolist()}
    for name, value in {
        "window": (40, 3),
        "segment_ids": (row_makers.random_ids((queries,), 4), row_makers.random_ids((keys,), 3)),
        "relative_bias": (heads, 21),
        "soft_cap": 2.0,
        "sinks": True,
        "return_logsumexp": True,
    }.items():
        options |= {name: value} if sometimes(0.2) else {}
    if sometimes():
        options |= {"dropout_rate": 0.2, "seed": [seed, 1]}
    faint = ~flags() if sometimes(0.4) else None
    biases = [] if faint is None else [faint.shape]
    biases += [broadcasting() for _ in range(random.integers(3))]
    hidden = [
        broadcasting() if sometimes(0.6) else () for _ in range(random.choice([0, 1, 1, 2, 3]))
    ]
    real = random.random((batch, queries)) < 0.7 if sometimes(0.2) else None
    fill = -3 if sometimes() else -1024
    hiding = row_makers.Hiding(hidden, fill, sometimes(0.4), sometimes(0.4), faint, real)
    query, key = (batch, queries, heads, 8), (batch, keys, key_heads, 8)
    row = row_makers.attention(query, key, biases, 5, True, hiding=hiding, **options)
    # A logit near the fill rounds coarsely, and a float64 oracle would hide the yardstick's error.
    return row_makers.extended(row) if hiding.adds or faint is not None or len(hidden) > 1 else row
