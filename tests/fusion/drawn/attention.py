"""The grammar of attention.

A layout names the axes of the logits: batch, heads, queries and keys, `m` for the batch and the
heads merged, and `g` and `r` for groups of heads and the heads in each.

A rule's weight depends on what was drawn before. Most faults need two or three rare things at once,
and independent draws would seldom bring them together.
"""

import numpy as np

from . import contexts, masks

_SIZES = {"b": "B", "h": "H", "q": "L", "k": "S", "m": "B * H", "g": "G", "r": "H // G"}
# What the queries and the keys are multiplied by.
_MAGNITUDES = {"plain": (1, 1), "large": (300, 300), "lopsided": (800, 1e-5)}
_LOWEST = {"f16": -65504.0, "bf16": -3e38, "f32": float(np.finfo(np.float32).min), "f64": -1e300}


def draw(p):
    p.fused_op, p.stock_op = "TfFusedAttention", "Softmax"
    _Attention(p).write()


class _Attention:
    def __init__(self, p):
        self.p = p
        # A tame program takes only steps that the docs list.
        self.tame = p.chance(0.35)
        p.xla = p.chance(1 / 12)
        self.magnitude = p.weighted({"plain": 14, "large": 5, "lopsided": 1.5})
        self.dtype = self.operand_type = p.weighted(
            {
                "plain": {"f32": 12, "f16": 1.5, "bf16": 1.5, "f64": 1.5},
                "large": {"f32": 12, "bf16": 0.5, "f64": 2},
                "lopsided": {"f16": 5, "f32": 1},
            }[self.magnitude]
        )
        self.is_cut = not self.tame and p.chance(0.7 if p.xla else 0.03)
        self.drops = not self.is_cut and self.magnitude == "plain" and p.chance(0.17)
        # One query, whose row a bias then broadcasts.
        self.grows = not self.is_cut and not self.drops and p.chance(0.07)
        self._choose_context()
        self._choose_sizes()
        self.layout = "bhqk"
        self.seen = set()
        # The masks that hid keys, each with the layout that it fits.
        self.masks = []
        self.zeros = []

    def _choose_context(self):
        p = self.p
        nestings = dict(contexts.NESTINGS)
        if self.is_cut:
            nestings = {("loop",): 4, ("function", "loop"): 1, ("cond", "loop"): 1, (): 2}
            p.unlisted.append("a size that depends on values")
            # XLA cannot differentiate a slice whose size changes from turn to turn.
            p.has_gradients = not p.xla
        elif self.drops:
            for nesting in nestings:
                nestings[nesting] *= (0 if self.tame else 16) if "recompute" in nesting else 1
        self.nesting = p.weighted(nestings)
        self.recomputes = "recompute" in self.nesting
        self.leaks = not (self.tame or self.nesting or self.drops) and p.chance(0.4)
        p.as_layer = p.chance(0.85 if self.leaks else 0.15)
        self.own_gradients = not (self.tame or self.leaks) and p.chance(0.2)
        self.holder = contexts.holder(p)
        self.held = p.pick(("s",), ("s", "built"), ("q", "k", "v", "built")) if self.leaks else ()
        # An oddity of the context shows only if the steps give no other reason to stay stock.
        self.is_odd = self.is_cut or self.leaks or self.own_gradients or self.grows
        self.is_odd |= self.recomputes
        self.tame |= self.is_odd and p.chance(0.8)

    def _choose_sizes(self):
        p = self.p
        groups, repeats = p.pick((1, 1), (2, 1), (2, 1), (3, 1), (1, 2), (2, 2))
        keys = p.pick(2, 3, 4, 5, 6, 7, 19) if self.drops or p.chance(0.95) else 70
        queries = p.pick(keys, keys, 1, 2, 3, 5, 9) if not self.grows else p.pick(keys, 4)
        self.size = {"b": p.pick(1, 2, 2, 3), "g": groups, "r": repeats, "q": queries, "k": keys}
        self.size |= {"h": groups * repeats, "d": p.pick(2, 3, 4, 8)}
        self.size |= {"m": self.size["b"] * self.size["h"], "e": p.pick(self.size["d"], 3)}
        self.unknown = "bqkm" if self.grows else p.pick("", "", "", "bm", "bqkm", "qk")
        if self.drops:
            self.size["e"] += keys

    def write(self):
        p = self.p
        self._operands()
        self._first_product()
        counts = (0, 0, 1, 1, 1, 2, 4) if self.is_odd else (0, 1, 1, 2, 2, 2, 3, 3, 4, 5)
        for _ in range(p.pick(*counts)):
            p.weighted(self._rules_before())()
        if self.grows:
            if "where" not in self.seen:
                self._where()
            self._step(f"s + {self._floats('bias', 'qk', whole=True)}")
        self._softmax()
        for _ in range(p.pick(0, 0, 0, 1, 1, 2)):
            p.weighted(self._rules_after())()
        if self.drops:
            self._dropout()
        self._second_product()
        self._close()

    def _close(self):
        p = self.p
        for zero in filter(None, self.zeros):
            p.write(f"    y += tf.cast({zero}, {self.dtype})")
        p.write("    return y")
        # The second turn negates the queries, which rounds nothing.
        counter = range(1 if self.drops else 2)
        turns = {"q": f"q * tf.cast(1 - 2 * i, {self.operand_type})"}
        if self.is_cut:
            counter, turns = range(1, min(self.size["k"], 4)), self.cuts
        shape = [self.size[x] for x in "bhqe"]
        contexts.close(p, self.nesting, shape, self.dtype, counter, turns)

    def _step(self, expression, name="s", dtype=None):
        p = self.p
        p.assign(name, expression, dtype or self.dtype)
        if name in self.held and p.chance(0.6 if "softmax" in expression or name != "s" else 0.2):
            p.write(f"    {self.holder.format(name)}")
            p.unlisted.append(f"{name} is held")
        elif p.chance(0.03):
            self.zeros.append(contexts.read_idly(p, name))

    def _move(self, op_type, expression, name="s"):
        if self.own_gradients and self.p.chance(0.4):
            expression = contexts.with_own_gradient(self.p, op_type, expression, name)
            self.p.unlisted.append("an own gradient")
        self._step(expression, name, self.dtype if name == "s" else self.operand_type)

    # The operands and the products.

    def _operands(self):
        p, size = self.p, self.size
        self.stored = p.pick("bhqd", "bqhd", "bqhd", "bqw")
        self.key_heads = "g" if size["r"] > 1 else "h"
        may_share = self.magnitude == "plain" and not (self.drops or self.is_cut)
        shares_values = may_share and size["e"] == size["d"] and p.chance(0.2)
        is_square = size["q"] == size["k"] and size["r"] == 1 and not self.grows
        shares_keys = may_share and is_square and p.chance(0.15)
        axes = {"q": "bhqd", "k": f"b{self.key_heads}kd", "v": f"b{self.key_heads}ke"}
        self.cuts = {}
        for name, factor in zip("qkv", (*_MAGNITUDES[self.magnitude], 1), strict=True):
            if (name == "k" and shares_keys) or (name == "v" and shares_values):
                p.write(f"    {name} = {'q' if name == 'k' else 'k'}")
            else:
                self._operand(name, axes[name], factor)
        position = 2 if self.stored == "bhqd" else 1
        if self.is_cut and not self.nesting:
            kept = np.arange(size["k"]) % 3 != 1
            p.add_input("present", kept, "bool")
            for name in "kv":
                p.write(f"    {name} = tf.boolean_mask({name}, present, axis={position})")
        self.cuts = {x: f"{x}[{':, ' * position}:i]" for x in "kv"}
        lengths = [
            f"tf.shape({name})[{axis}]"
            if label in self.unknown or (label == "k" and self.is_cut) or p.chance(0.2)
            else str(size[label])
            for label, name, axis in (("b", "q", 0), ("q", "q", position), ("k", "k", position))
        ]
        p.write(f"    B, L, S, H, G = {', '.join(lengths)}, {size['h']}, {size['g']}")
        for name in "qkv":
            p.assign(name, name, self.dtype)
            if self.stored == "bqw":
                tail = f"{size[axes[name][1]]}, {size[axes[name][3]]}"
                length = "L" if name == "q" else "S"
                self._move("Reshape", f"tf.reshape({name}, [B, {length}, {tail}])", name)

    def _operand(self, name, axes, factor):
        p = self.p
        shape = [1 if x == "q" and self.grows else self.size[x] for x in axes]
        value = p.numbers.standard_normal(shape) * factor
        if name == "v" and self.drops:
            # The last features of the result are then the weights themselves.
            value[..., -self.size["k"] :] = np.eye(self.size["k"])
        known = [None if x in self.unknown else n for x, n in zip(axes, shape, strict=True)]
        if self.stored != "bhqd":
            value, known = value.swapaxes(1, 2), [known[i] for i in (0, 2, 1, 3)]
        if self.stored == "bqw":
            value, known = value.reshape(*value.shape[:2], -1), [*known[:2], known[2] * known[3]]
        p.add_input(name, value, self.dtype, known, about=f"normal * {factor}")

    def _first_product(self):
        p, size = self.p, self.size
        ways = {"matmul": 4, "transposed": 3, "einsum": 3}
        if not self.grows:
            ways |= {"merged": 1.5, "grouped": 4 * (size["r"] > 1)}
        way = p.weighted(ways)
        self.order = "bhqd" if self.stored == "bhqd" else "bqhd"
        if self.order == "bqhd" and way not in ("einsum", "grouped"):
            self.order = "bhqd"
            for name in "qkv":
                self._move("Transpose", f"tf.transpose({name}, [0, 2, 1, 3])", name)
        if size["r"] > 1:
            how = p.pick("repeat", "repeat", "tile", "broadcast")
            for name in "v" if way == "grouped" else "kv":
                self._repeat(name, "repeat" if way == "grouped" else how)
        if p.chance(0.15):
            self._step("q * 0.5", "q")
        keys = self.order.replace("q", "k")
        if way == "matmul":
            self._step("tf.matmul(q, k, transpose_b=True)")
        elif way == "transposed":
            self._move("Transpose", "tf.transpose(k, [0, 1, 3, 2])", "k")
            self._step("q @ k")
        elif way == "einsum":
            self.layout = p.pick("bhqk", "bhqk", "bqhk", "bhkq", "hbqk")
            swapped = f"tf.einsum('{keys},{self.order}->{self.layout}', k, q)"
            self._step(p.pick(f"tf.einsum('{self.order},{keys}->{self.layout}', q, k)", swapped))
        elif way == "merged":
            self._move("Reshape", f"tf.reshape(q, [-1, L, {size['d']}])", "q")
            self._move("Reshape", f"tf.reshape(k, [B * H, S, {size['d']}])", "k")
            self.layout = "mqk"
            self._step("tf.matmul(q, k, transpose_b=True)")
        else:
            split = self.order.replace("h", "gr")
            self._move("Reshape", f"tf.reshape(q, {self._shape(split)})", "q")
            self.layout = "bgrqk"
            self._step(f"tf.einsum('{split},{keys.replace('h', 'g')}->bgrqk', q, k)")

    def _repeat(self, name, how):
        axis, repeats = self.order.index("h"), self.size["r"]
        axes = self.order.replace("q", "k").replace("d", "e" if name == "v" else "d")
        if how == "repeat":
            expression = f"tf.repeat({name}, {repeats}, axis={axis})"
        elif how == "tile":
            expression = f"tf.tile({name}, {[repeats if i == axis else 1 for i in range(4)]})"
        else:
            wide = self._shape(axes.replace("h", "gr"))
            copies = f"tf.broadcast_to(tf.expand_dims({name}, {axis + 1}), {wide})"
            expression = f"tf.reshape({copies}, {self._shape(axes)})"
        self._step(expression, name)

    def _second_product(self):
        p = self.p
        if self.dtype != self.operand_type and p.chance(0.7):
            self._cast(self.operand_type)
        elif self.dtype != self.operand_type:
            self._step(f"tf.cast(v, {self.dtype})", "v")
        if self.layout == "mqk" and self.order == "bhqd":
            self._step(f"tf.reshape(v, {self._shape('mke')})", "v")
            p.assign("y", f"tf.reshape(s @ v, {self._shape('bhqe')})", self.dtype)
            return
        if len(self.layout) != 4:
            self._arrange("bhqk")
        values = self.order.replace("q", "k").replace("d", "e")
        if (self.layout, values) == ("bhqk", "bhke") and p.chance(0.7):
            p.assign("y", "s @ v", self.dtype)
        elif p.chance(0.5):
            p.assign("y", f"tf.einsum('{self.layout},{values}->bhqe', s, v)", self.dtype)
        else:
            product = f"tf.einsum('{values},{self.layout}->bqhe', v, s)"
            p.assign("y", f"tf.transpose({product}, [0, 2, 1, 3])", self.dtype)

    # Layouts, and the tensors that join the logits.

    def _shape(self, axes):
        return f"[{', '.join(_SIZES.get(x) or str(self.size[x]) for x in axes)}]"

    def _arrange(self, layout):
        if layout == self.layout:
            return
        if "bhqk" not in (layout, self.layout):
            self._arrange("bhqk")
        if len(layout) == len(self.layout):
            self._move("Transpose", f"tf.transpose(s, {[self.layout.index(x) for x in layout]})")
        else:
            self._move("Reshape", f"tf.reshape(s, {self._shape(layout)})")
        self.layout = layout

    def _rearrange(self):
        layouts = ["bhqk", "bhqk", "bqhk", "bhkq", "hbqk"] + ["mqk", "bgrqk"] * (not self.grows)
        self._arrange(self.p.pick(*layouts))

    def _side_shapes(self, axes, whole=False):
        """The true and the traced shape of a tensor that varies along some of `axes`."""
        p, shape, known = self.p, [], []
        for x in self.layout:
            varies = (x if x in "qk" else "b") in axes and (whole or p.chance(0.75))
            varies &= not (x == "k" and self.is_cut) and not (x == "q" and self.grows and not whole)
            shape.append(self.size[x] if varies else 1)
            # A size of 1 that the trace does not know must broadcast all the same.
            known.append(None if x in self.unknown and (varies or p.chance(0.2)) else shape[-1])
        while known and known[0] == 1 and p.chance(0.5):
            del shape[0], known[0]
        return shape, known

    def _floats(self, stem, axes, make=None, about="normal", whole=False, roles=None):
        p = self.p
        shape, known = self._side_shapes(axes, whole)
        value = (make or p.numbers.standard_normal)(shape)
        roles = roles or {"argument": 6, "captured": 1, "variable": 1, "constant": 2}
        role = p.weighted(roles)
        on_keys = known[self.layout.index("k") - len(self.layout) :][:1]
        is_open = len(known) >= len(self.layout) - self.layout.index("k") and on_keys == [None]
        if stem in ("scale", "factor") and role == "argument" and is_open:
            p.unlisted.append("a factor that may differ from key to key")
        # tf.recompute_grad differentiates only its arguments.
        if self.recomputes and role != "constant":
            role = "argument"
        name = p.add_input(p.name(stem), value, self.dtype, known, role, about)
        return f"tf.constant({name})" if role == "constant" else name

    def _fitted(self, matrix):
        """An expression of shape `[L, S]`, in the present layout."""
        if self.layout == "bhkq":
            return f"tf.transpose({matrix})"
        if self.layout == "bqhk":
            return f"{matrix}[:, None, :]"
        return matrix + self.p.pick("", "", "[None]")

    def _mask(self):
        """The name of a boolean that is true where a key is seen."""
        p = self.p
        parts = [self._mask_part() for _ in range(p.pick(1, 1, 1, 1, 2))]
        name = p.name("sees")
        p.write(f"    {name} = {p.pick(' & ', ' & ', ' | ').join(parts)}")
        self.masks.append((name, self.layout))
        return name

    def _mask_part(self):
        p = self.p
        way = p.weighted({"positions": 5, "band": 1.5, "table": 1, "input": 3 * (not self.grows)})
        if way == "positions":
            # XLA aborts on a cumulative sum over a size that it only bounds.
            return self._fitted(masks.from_positions(p, may_sum=not self.is_cut))
        if way == "band":
            return self._fitted(masks.from_band_part(p))
        if way == "table":
            return self._fitted(masks.from_a_constant(p, max(self.size["q"], self.size["k"])))
        shape, known = self._side_shapes(p.pick("bk", "bqk"))
        dtype = p.pick("bool", "bool", "int32", "int64", "uint8", "float32")
        others = {"bool": [1], "uint8": [2, 255], "float32": [0.25, -1]}.get(dtype, [2, -1])
        value = p.numbers.choice([0, 0, 1, 1, 1, *others], shape)
        name = p.add_input(p.name("mask"), value, dtype, known, about=f"0, 1 or one of {others}")
        if dtype == "bool":
            return name
        tests = ("tf.cast({}, tf.bool)", "({} > 0)", "tf.not_equal({}, 0)", "tf.equal({}, 1)")
        return p.pick(*tests).format(name)

    def _low_number(self):
        lowest = _LOWEST[self.dtype]
        return self.p.pick(-1e4, -1e4, -1e4, max(-1e9, lowest), max(-1e9, lowest), -3e4, lowest)

    def _number(self, value):
        return f"tf.constant({value}, {self.dtype})".replace("inf", "np.inf")

    # The steps before the softmax.

    def _rules_before(self):
        wild, seen = not self.tame, self.seen
        is_wide = self.dtype == "f64" != self.operand_type
        may_scale = wild or not seen & {"where", "cap", "product"}
        is_fresh = self.magnitude == "lopsided" and not seen
        return {
            self._scale: 2,
            self._tensor_scale: may_scale * (25 if is_fresh else 1),
            self._cap: 0.8 * (wild or not seen - {"scale"}),
            self._bias: 40 if is_wide and "bias" not in seen else 3,
            self._distance_bias: 0.9,
            self._added_mask: 2,
            self._given_mask: 4 if "where" in seen else 0.5,
            self._where: 15 if self.grows and "where" not in seen else 4.5,
            self._multiplied_mask: 0.6,
            self._cast: 1,
            self._widen: 1.5 * (wild and self.dtype == "f32"),
            self._rearrange: 1.2,
            self._look_alike: 0.7 * wild,
        }

    def _scale(self):
        number = self.p.pick(0.5, 0.35, 2.0, -0.7, 8.0)
        ways = [f"s * {number}", f"{number} * s", f"s / {number}"]
        ways.append(f"s * tf.math.rsqrt(tf.cast(tf.shape(q)[-1], {self.dtype}))")
        self._step(self.p.pick(*ways))

    def _tensor_scale(self):
        p = self.p
        if self.seen & {"where", "cap", "product"}:
            p.unlisted.append("a tensor scales masked or capped logits")
        size = 0.01 if self.magnitude == "lopsided" else p.pick(1, 1, -1)
        divides = p.chance(0.5)
        size = size if divides else 1 / size
        factor = self._floats(
            "scale", p.pick("", "b", "bq"), lambda x: p.numbers.uniform(0.5, 1.5, x) * size,
            f"about {size}",
        )  # fmt: skip
        self._step(f"s / {factor}" if divides else f"s * {factor}")
        self.seen.add("scale")

    def _cap(self):
        if self.seen - {"scale"}:
            self.p.unlisted.append("a late cap")
        cap = self.p.pick(2.0, 30.0, 3e4 if self.magnitude == "large" else 5.0)
        self._step(f"s / {cap}")
        self._step("tanh(s)")
        self._step(f"s * {cap}")
        self.seen.add("cap")

    def _add(self, term):
        self._step(self.p.pick(f"s + {term}", f"s + {term}", f"{term} + s", f"s - -{term}"))
        self.seen.add("bias")

    def _bias(self):
        p = self.p
        is_large = self.magnitude == "large" and self.dtype != "f16"
        spread = p.pick(1, 1e5, 1e5) if is_large else 1
        offsets = {"f64": (0, 1e9, 1e9, -1e9), "f16": (0, 0, 0, -1e4)}
        offset = p.pick(*offsets.get(self.dtype, (0,) * 8 + (1e9, -2e4)))
        bias = self._floats(
            "bias", "bqk", lambda x: p.numbers.standard_normal(x) * spread + offset,
            f"normal * {spread} + {offset}",
            roles={"argument": 1, "constant": 2} if spread > 1 else None,
        )  # fmt: skip
        if "(" not in bias and not offset and p.chance(0.3):
            name = p.name("built")
            self._step(p.pick(f"{bias} + {self._floats('bias', 'bk')}", f"{bias} * 2"), name)
            bias = name
        if p.chance(0.2):
            self._step(f"s - {bias}")
            self.seen.add("bias")
        else:
            self._add(bias)

    def _distance_bias(self):
        """The positions are exact in their type, and so is their difference."""
        p = self.p
        start = p.pick(0, *[{"f32": 2**23, "f64": 2**52}.get(self.dtype, 0)] * 3)
        i, j = (f"(tf.cast(tf.range({x}), {self.dtype}) + {start})" for x in "LS")
        name = p.name("distance")
        difference = p.pick(*[f"{j}[None, :] + -{i}[:, None]"] * 2, f"{j} - {i}[:, None]")
        p.write(f"    {name} = {difference}")
        self._add(self._fitted(name))

    def _added_mask(self):
        p, sees, low = self.p, self._mask(), self._low_number()
        ways = [f"((1 - tf.cast({sees}, {self.dtype})) * {low})"]
        ways.append(f"(tf.cast(~{sees}, {self.dtype}) * {low})")
        low = -np.inf if p.chance(0.2) else low
        ways.append(f"tf.where({sees}, {self._number(0)}, {self._number(low)})")
        self._add(p.pick(*ways))

    def _given_mask(self):
        p, low = self.p, self._low_number()
        self._add(
            self._floats("added", "bk", lambda x: (p.numbers.random(x) < 0.5) * low, f"0 or {low}")
        )

    def _where(self):
        p, sees = self.p, self._mask()
        fill = p.weighted(
            {
                self._number(self._low_number()): 12,
                self._number(-np.inf): 1.5,
                self._number(p.pick(0, -30.0, 5.0, 1e4)): 1,
                f"tf.ones_like(s) * {self._low_number()}": 1,
                "": 1,
            }
        )
        fill = fill or self._floats("fill", p.pick("", "bq", "bqk"))
        ways = [f"tf.where({sees}, s, {fill})"] * 2 + [f"tf.where(~{sees}, {fill}, s)"]
        self._step(p.pick(*ways))
        self.seen.add("where")

    def _multiplied_mask(self):
        keep = self.p.name("keep")
        self.p.write(f"    {keep} = tf.cast({self._mask()}, {self.dtype})")
        self._step(f"s * {keep} - {-self._low_number()} * (1 - {keep})")
        self.seen.add("product")

    def _cast(self, dtype=None):
        if dtype is None:
            weights = {"f32": 6, "bf16": 1, "f16": self.magnitude != "large"}
            dtype = self.p.weighted(weights | {"f64": 3 * (self.operand_type == "f64")})
        if dtype != self.dtype:
            self.dtype = dtype
            self._step(f"tf.cast(s, {dtype})")

    def _widen(self):
        if self.operand_type != "f64":
            self.p.unlisted.append("a cast to float64")
        self._cast("f64")

    def _look_alike(self):
        """Each is smooth or exact, so that rounding cannot flip it."""
        p = self.p
        ways = ["tf.reverse(s, [-1])", "-s", "tf.nn.softsign(s)", "s + s", "tf.identity(s)"]
        ways += ["s - tf.reduce_mean(s, -2, keepdims=True)", "1 - s", None, None]
        self._step(p.pick(*ways) or f"s * {self._floats('factor', 'bqk')}")
        p.unlisted.append("a look-alike")

    def _softmax(self):
        p = self.p
        if self.layout[-1] != "k" and (self.tame or p.chance(0.7)):
            self._arrange(p.pick("bhqk", "bqhk"))
        if self.layout[-1] != "k":
            p.unlisted.append("a softmax over the queries")
        has_sink = self.layout[-1] == "k" and p.chance(0.08)
        if has_sink:
            rows = "tf.shape(s)[:-1]" if self.grows or p.chance(0.5) else None
            shape = f"tf.concat([{rows}, [1]], 0)" if rows else self._shape(self.layout[:-1])
            shape = shape if rows else f"{shape[:-1]}, 1]"
            sink = self._floats("sink", "b")
            self._step(f"tf.concat([s, tf.broadcast_to({sink}, {shape})], -1)")
        if p.chance(0.12):
            axis = -1 if self.tame or p.chance(0.7) else -2
            largest = f"tf.reduce_max(s, {axis}, keepdims=True)"
            # Which of two near entries is the largest of a column would be up to rounding.
            largest = largest if axis == -1 else f"tf.stop_gradient({largest})"
            # A step of its own, since its gradient is a rounded sum that cancels the softmax's.
            p.assign("largest", p.pick(largest, f"tf.stop_gradient({largest})"), self.dtype)
            self._step("s - largest")
            p.unlisted += ["a column's maximum"] * (axis == -2)
        self._step("softmax(s)")
        if has_sink:
            self._step("s[..., :-1]")

    # The steps after it.

    def _rules_after(self):
        fitting = [name for name, layout in self.masks if layout == self.layout]
        return {
            self._scale: 1,
            self._row_factor: 1,
            lambda: self._zero(self.p.pick(*fitting)): 4 * bool(fitting),
            self._zero_others: 0.5 * (not self.tame),
            self._cast: 1,
            self._rearrange: 1,
            self._look_alike: 0.4 * (not self.tame and not self.drops),
        }

    def _row_factor(self):
        p = self.p
        factor = self._floats("factor", "bq", lambda x: p.numbers.uniform(0.5, 2, x), "about 1")
        self._step(f"s {p.pick('*', '/')} {factor}")

    def _zero(self, sees):
        if len(self.masks) > 1:
            self.p.unlisted.append("zeroing by only some masks")
        ways = f"tf.where({sees}, s, {self._number(0)})", f"s * tf.cast({sees}, {self.dtype})"
        self._step(self.p.pick(ways[0], *ways))

    def _zero_others(self):
        self.p.unlisted.append("zeroing by another mask")
        self._zero(self._mask())

    def _dropout(self):
        p, keys = self.p, self.size["k"]
        if self.layout not in ("bhqk", "mqk", "bgrqk"):
            self._arrange("bhqk")
        # Only a seed makes the stock passes draw the same.
        seed = f"[{p.seed}, 1]" if self.recomputes or p.chance(0.5) else None
        self._step(f"dropout(s, {p.pick(0.25, 0.5)}, seed={seed})")
        p.read_kept = lambda y: y[..., -keys:] != 0
        p.unlisted += ["dropout under recomputation"] * self.recomputes
