"""The grammar of a language model's head.

The logits `z` are `[B, L, V]`, and `s` holds the tokens' losses.
"""

from . import contexts


def draw(p):
    p.fused_op, p.stock_op = "TfFusedLinearCrossEntropy", "SparseSoftmaxCrossEntropyWithLogits"
    _Head(p).write()


class _Head:
    def __init__(self, p):
        self.p = p
        # A tame program takes only steps that the docs list.
        self.tame = p.chance(0.5)
        p.xla = p.chance(1 / 10)
        self.dtype = self.operand_type = p.weighted({"f32": 8, "f16": 1, "bf16": 1, "f64": 1})
        self.is_large = self.dtype in ("f32", "f64") and p.chance(0.15)
        self.nesting = p.weighted(contexts.NESTINGS)
        self.leaks = not (self.tame or self.nesting) and p.chance(0.4)
        self.own_gradients = not (self.tame or self.leaks) and p.chance(0.3)
        # An oddity of the context shows only if the steps give no other reason to stay stock.
        self.tame |= self.leaks or self.own_gradients
        p.as_layer = p.chance(0.8 if self.leaks else 0.25)
        self.holder = contexts.holder(p)
        self.tokens = [p.pick(1, 2, 3), p.pick(1, 2, 5)]
        self.channels, self.classes = p.pick(1, 3, 8), p.pick(1, 2, 5, 5, 19, 70)
        # Which of the two axes of the tokens are unknown while tracing.
        self.unknown = p.pick((), (), (0,), (0, 1))
        # Whether rounding could change which of a token's logits is the largest.
        self.may_tie = self.dtype in ("f16", "bf16") or self.is_large
        self.extras = []

    def write(self):
        p = self.p
        labels = p.numbers.integers(self.classes, size=self.tokens)
        p.add_input("labels", labels, p.pick("int32", "int64"), self._traced(self.tokens))
        self._product()
        steps = [self._cast, self._bias, self._cap, self._cast, self._swap, self._predict]
        steps = [x for x in [*steps, self._blank] if p.chance(0.45)]
        if not self.tame:
            steps += [self._look_alike] * p.chance(0.4)
            p.random.shuffle(steps)
            p.unlisted.append("steps in any order")
        for step in steps:
            step()
        self._cross_entropy()
        for _ in range(p.pick(0, 1, 1, 2, 3)):
            p.pick(self._weigh, self._weigh, self._mask, self._mask, self._cast_losses)()
        shape = self._reduce()
        for extra in filter(None, self.extras):
            p.assign("s", f"s + tf.cast({extra}, {self.dtype})", self.dtype)
        p.write("    return s")
        turns = {"h": f"h * tf.cast(1 - 2 * i, {self.operand_type})"}
        contexts.close(p, self.nesting, shape, self.dtype, range(2), turns)

    def _traced(self, shape):
        return [None if i in self.unknown else n for i, n in enumerate(shape)]

    def _floats(self, stem, shape, scale=1, roles=("argument", "captured", "variable"), like=None):
        p, value = self.p, scale * self.p.numbers.standard_normal(shape)
        # A recomputed function gives no gradient to a tensor that it captures.
        role = "argument" if "recompute" in self.nesting else p.pick(*roles)
        name = p.add_input(p.name(stem), value, self.dtype, like, role)
        return f"tf.convert_to_tensor({name})" if role == "variable" else name

    def _step(self, expression, name="z"):
        p = self.p
        p.assign(name, expression, self.dtype)
        if self.leaks and p.chance(0.25):
            p.write(f"    {self.holder.format(name)}")
            p.unlisted.append(f"{name} is held")
        elif self.own_gradients and p.chance(0.25):
            reshape = f"tf.reshape({name}, tf.shape({name}))"
            p.write(f"    {name} = {contexts.with_own_gradient(p, 'Reshape', reshape, name)}")
            p.unlisted.append("an own gradient")
        elif p.chance(0.05) and "reduce" not in expression:
            self.extras.append(contexts.read_idly(p, name))

    # The steps before the cross-entropy.

    def _product(self):
        p, (batch, length) = self.p, self.tokens
        is_shifted, is_tied = p.chance(0.2), p.chance(0.5)
        shape = [batch, length + is_shifted, self.channels]
        hidden = p.numbers.standard_normal(shape) * (1e4 if self.is_large else 1)
        p.add_input("h", hidden, self.dtype, self._traced(shape))
        kernel = self._floats("kernel", [self.channels, self.classes][:: -1 if is_tied else 1])
        p.write(f"    k = {f'tf.transpose({kernel})' if is_tied else kernel}")
        if is_tied and self.leaks and p.chance(0.3):
            p.write(f"    {self.holder.format('k')}")
        ways = ["tf.matmul(h, k)", "tf.tensordot(h, k, 1)", "tf.einsum('cv,...c->...v', k, h)"]
        ways.append("tf.einsum('cbl,cv->blv', tf.transpose(h, [2, 0, 1]), k)")
        ways += [f"tf.matmul(h, {kernel}, transpose_b=True)"] * is_tied
        self._step(p.pick(*ways))
        if is_shifted:
            self._step(p.pick("z[:, :-1]", "z[..., 1:, :]"))
            p.unlisted += ["a slice of unknown length"] * (1 in self.unknown)

    def _cast(self):
        wider = {"f16": "f32", "bf16": "f32"}.get(self.dtype, self.dtype)
        self.dtype = wider if self.tame else self.p.pick(wider, "f32", "f64")
        self._step(f"tf.cast(z, {self.dtype})")

    def _bias(self):
        p = self.p
        bias = self._floats("bias", [self.classes], 1e9 if self.is_large and p.chance(0.3) else 1)
        p.unlisted += ["a wider bias"] * (self.dtype != self.operand_type)
        self._step(p.pick(f"z + {bias}", f"{bias}[None] + z", f"tf.nn.bias_add(z, {bias})"))

    def _cap(self):
        cap = self.p.pick(8.0, 30.0)
        self._step(self.p.pick(f"z / {cap}", f"z * {1 / cap}"))
        self._step("tanh(z)")
        self.p.unlisted += ["the own gradient of a float64 tanh"] * (self.dtype == "f64")
        self._step(f"{cap if self.tame or self.p.chance(0.7) else cap + 1} * z")

    def _swap(self):
        self._step("tf.transpose(z, [1, 0, 2])")
        self._step("tf.transpose(z, [1, 0, 2])")

    def _predict(self):
        p = self.p
        if not self.may_tie:
            axis = p.pick(-1, 2) if self.tame else p.pick(-1, -1, 1)
            p.write(f"    best = tf.argmax(z, {axis}, {p.pick('tf.int32', 'tf.int64')})")
            # Each token's prediction counts differently.
            self.extras.append("tf.reduce_sum(tf.cumsum(tf.reshape(best, [-1]))) % 7")

    def _blank(self):
        keeps, fill = self._keeps(), f"tf.cast({self.p.pick(0, 0, -3)}, {self.dtype})"
        self._step(f"tf.where({keeps}[..., None], {self.p.pick(f'z, {fill}', f'{fill}, z')})")
        self.may_tie = True

    def _look_alike(self):
        ways = ["-z", "z + z", "z * 2", "tf.nn.softsign(z)", "z[..., ::-1]", "z * z[..., :1]"]
        self._step(self.p.pick(*ways[: 5 if self.is_large or self.dtype == "f16" else 6]))

    def _keeps(self):
        """A mask, some of whose axes may turn out to broadcast."""
        p = self.p
        shape = [p.pick(n, n, 1) for n in self.tokens]
        return p.add_input(
            p.name("keeps"), p.numbers.random(shape) < 0.7, "bool", self._traced(shape)
        )

    def _cross_entropy(self):
        if self.p.chance(0.7):
            self._step("cross_entropy(labels, z)", "s")
            return
        self._step(f"tf.reshape(z, [-1, {self.classes}])")
        self._step("cross_entropy(tf.reshape(labels, [-1]), z)", "s")
        self._step("tf.reshape(s, tf.shape(labels))", "s")

    # The steps after it.

    def _weigh(self):
        p = self.p
        if p.chance(0.5):
            weights = self._floats("weights", self.tokens, like=self._traced(self.tokens))
        else:
            weights = f"(tf.cast({self._keeps()}, {self.dtype}) * 1.5)"
        self._step(p.pick(f"s * {weights}", f"{weights} * s"), "s")

    def _mask(self):
        fill = self.p.pick(*[f"tf.cast({x}, {self.dtype})" for x in (0, 0, 2)], "tf.zeros_like(s)")
        self._step(f"tf.where({self._keeps()}, {self.p.pick(f's, {fill}', f'{fill}, s')})", "s")

    def _cast_losses(self):
        self.dtype = self.p.pick("f32", "f32", "f64")
        self._step(f"tf.cast(s, {self.dtype})", "s")

    def _reduce(self):
        """Returns the shape of the result."""
        p = self.p
        if p.chance(0.25):
            return self.tokens
        if p.chance(0.15):
            # These weights repeat each loss.
            self._step(f"s * tf.cast(tf.reshape([1, 3], [2, 1, 1]), {self.dtype})", "s")
        elif p.chance(0.15):
            self._step("tf.reduce_sum(s, -1)", "s")
        self._step(p.pick("tf.reduce_sum(s)", "tf.reduce_mean(s)"), "s")
        return []
