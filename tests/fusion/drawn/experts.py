"""The grammar of a dense mixture of experts.

Letters name axes: `b` and `l` the tokens, `e` the experts, `k` the slots and `c` the channels.
`d` holds the experts' results, `z` the router's logits, and `r` the routing weights.
"""

from . import contexts


def draw(p):
    p.fused_op = "TfFusedExpertMatmul"
    _Mixture(p).write()


def _aligned(expression, own, wanted):
    """Transposes a tensor with the axes `own`, and adds axes, so that it broadcasts to `wanted`."""
    order = [own.index(x) for x in wanted if x in own]
    if order != sorted(order):
        expression = f"tf.transpose({expression}, {order})"
    if len(own) == len(wanted):
        return expression
    return f"{expression}[{', '.join(':' if x in own else 'None' for x in wanted)}]"


class _Mixture:
    def __init__(self, p):
        self.p = p
        # A tame program takes only steps that the docs list.
        self.tame = p.chance(0.55)
        p.xla = p.chance(1 / 10)
        self.dtype = p.weighted({"f32": 8, "f16": 1, "bf16": 1, "f64": 1})
        self.is_large = self.dtype in ("f32", "f64") and p.chance(0.15)
        self.nesting = p.weighted(contexts.NESTINGS)
        self.leaks = not (self.tame or self.nesting) and p.chance(0.4)
        self.own_gradients = not (self.tame or self.leaks) and p.chance(0.3)
        # An oddity of the context shows only if the steps give no other reason to stay stock.
        self.tame |= self.leaks or self.own_gradients
        # It befalls either the experts' results or the routing, or the one would hide the other.
        self.odd_routing = (self.leaks or self.own_gradients) and p.chance(0.5)
        p.as_layer = p.chance(0.8 if self.leaks else 0.25)
        self.holder = contexts.holder(p)
        # Sizes are often equal, so that they do not tell the axes apart.
        experts = p.pick(2, 3, 4, 4, 7)
        self.sizes = {"b": p.pick(1, 2, experts), "l": p.pick(1, 3, experts), "e": experts}
        self.sizes |= {"k": p.pick(1, 2, 2, experts), "c": p.pick(2, 5, experts)}
        self.tokens = p.pick("b", "b", "bl")
        self.unknown = p.pick("", "", "b", "bl")
        self.axes = self.tokens + "c"
        self.extras = []
        # Whether a reshape merges axes, and whether the inputs' unknown sizes are seen to be equal.
        self.merges, self.sizes_agree = False, p.chance(0.6)

    def write(self):
        p = self.p
        tokens = p.numbers.standard_normal(self._shape(self.axes)) * (1e4 if self.is_large else 1)
        p.add_input("x", tokens, self.dtype, self._traced(self.axes))
        self._first_product()
        self._route()
        for layer in range(p.pick(1, 2, 2, 2)):
            if layer:
                self._product()
            steps = [self._bias, self._activate, self._gate, self._scale, self._move, self._mask]
            steps += [self._normalize, *[self._regroup] * p.chance(0.3)]
            steps += [self._mix] * (not self.tame)
            for step in p.random.sample(steps, p.pick(0, 1, 2, 3)):
                step()
        self._weigh_and_sum()
        if self.merges and {*self.unknown} & {*self.tokens} and not self.sizes_agree:
            p.unlisted.append("a reshape of sizes that may yet broadcast")
        for extra in filter(None, self.extras):
            p.assign("y", f"y + tf.cast({extra}, {self.dtype})", self.dtype)
        p.write("    return y")
        turns = {"x": f"x * tf.cast(1 - 2 * i, {self.dtype})"}
        contexts.close(p, self.nesting, self._shape(self.axes), self.dtype, range(2), turns)

    def _shape(self, axes):
        return [self.sizes[x] for x in axes]

    def _traced(self, axes):
        return [None if x in self.unknown else self.sizes[x] for x in axes]

    def _sized(self, name, axes):
        """With the sizes of `x`, as a tensor that is computed from it has."""
        if not (self.sizes_agree and {*self.unknown} & {*axes}):
            return name
        sizes = (f"tf.shape(x)[{'bl'.index(a)}]" if a in "bl" else self.sizes[a] for a in axes)
        return f"tf.reshape({name}, [{', '.join(map(str, sizes))}])"

    def _shuffled(self, axes):
        return "".join(self.p.random.sample(axes, len(axes)))

    def _floats(self, stem, axes, scale=1):
        p, value = self.p, scale * self.p.numbers.standard_normal(self._shape(axes))
        # A recomputed function gives no gradient to a tensor that it captures.
        roles = ["argument", *["captured", "variable"] * ("recompute" not in self.nesting)]
        # A tensor that is no argument knows its sizes.
        role = "argument" if self.sizes_agree and {*self.unknown} & {*axes} else p.pick(*roles)
        name = p.add_input(p.name(stem), value, self.dtype, self._traced(axes), role)
        return f"tf.convert_to_tensor({name})" if role == "variable" else self._sized(name, axes)

    def _step(self, expression, name="d", dtype=None):
        p = self.p
        p.assign(name, expression, dtype or self.dtype)
        odds = 0.4 * (self.odd_routing != (name in ("d", "gate")))
        if self.leaks and p.chance(odds):
            p.write(f"    {self.holder.format(name)}")
            p.unlisted.append(f"{name} is held")
        elif self.own_gradients and p.chance(odds):
            reshape = f"tf.reshape({name}, tf.shape({name}))"
            p.write(f"    {name} = {contexts.with_own_gradient(p, 'Reshape', reshape, name)}")
            p.unlisted.append("an own gradient")
        elif p.chance(0.05):
            self.extras.append(contexts.read_idly(p, name))

    # The products. The letter `m` names their outputs, which then become the channels.

    def _kernels(self, axes):
        self.sizes["m"] = self.p.pick(2, 4, 6, self.sizes["e"])
        return self._floats("kernels", axes, 0.5)

    def _multiplied(self, expression, axes):
        self.axes, self.sizes["c"] = axes.replace("m", "c"), self.sizes["m"]
        self._step(expression)

    def _first_product(self):
        p, tokens = self.p, self.tokens
        p.stock_op = p.pick("Einsum", "Einsum", "BatchMatMulV2", "MatMul")
        if p.stock_op == "Einsum":
            self._einsum("x")
        elif p.stock_op == "MatMul":
            own, self.merges = self._shuffled("ecm"), True
            product = f"tf.tensordot(x, {self._kernels(own)}, [[-1], [{own.index('c')}]])"
            self._multiplied(product, tokens + own.replace("c", ""))
        else:
            rows, experts = "x", self.sizes["e"]
            if p.chance(0.5):
                rows = f"tf.tile(x[None], {[experts, 1, *[1] * len(tokens)]})"
            self._matmul(rows, "e" + tokens)

    def _einsum(self, name):
        own, result = self._shuffled("ecm"), self._shuffled(self.tokens + "em")
        operands = [(self.axes, name), (own, self._kernels(own))][:: self.p.pick(1, -1)]
        terms, tensors = zip(*operands, strict=True)
        self._multiplied(f"tf.einsum('{','.join(terms)}->{result}', {', '.join(tensors)})", result)

    def _matmul(self, rows, axes):
        own = self.p.pick("ecm", "emc")
        kernels = _aligned(self._kernels(own), own, axes[:-1] + own[1:])
        self._multiplied(f"tf.matmul({rows}, {kernels}, transpose_b={own == 'emc'})", axes + "m")

    def _product(self):
        if self.p.chance(0.6):
            self._einsum("d")
        else:
            axes = self._shuffled("e" + self.tokens[:-1]) + self.tokens[-1]
            self._matmul(_aligned("d", self.axes, axes + "c"), axes)

    # The steps between them.

    def _operand(self, stem, axes, scale=1):
        axes = self._shuffled(axes)
        return _aligned(self._floats(stem, axes, scale), axes, self.axes)

    def _bias(self):
        p = self.p
        scale = 1e9 if self.is_large and p.chance(0.3) else 1
        bias = self._operand("bias", p.pick("ec", "ec", "e", "c", self.tokens + "ec"), scale)
        self._step(p.pick(f"d + {bias}", f"{bias} + d", f"{bias} - d"))

    def _scale(self):
        self._step(f"d * {self._operand('scale', self.p.pick('e', 'ec', 'be', 'b'))}")

    def _activation(self, name):
        ways = ["tf.nn.silu({})", "tf.nn.relu({})", "tf.nn.gelu({})", "tf.nn.gelu({}, True)"]
        ways += ["tf.clip_by_value({}, -1, 2)", "tf.nn.leaky_relu({}, 0.25)", "tf.tanh({})"]
        return self.p.pick(*ways, "tf.nn.silu({}, 1.5)").format(name)

    def _activate(self):
        if self.dtype in ("f16", "bf16") and self.p.chance(0.5):
            self._step("tf.cast(d, f32)", dtype="f32")
            self._step(f"tf.cast({self._activation('d')}, {self.dtype})")
        else:
            self._step(self._activation("d"))

    def _gate(self):
        p, axis, half = self.p, self.axes.index("c"), self.sizes["c"] // 2
        if self.sizes["c"] % 2 or half == 1:
            parts = "d, d"
        else:
            before, self.sizes["c"] = ":, " * axis, half
            parts = p.pick(f"tf.split(d, 2, {axis})", f"d[{before}::2], d[{before}-1::-2]")
        p.write(f"    gate, value = {parts}")
        self._step(self._activation("gate"), "gate")
        self._step("gate * value")

    def _normalize(self):
        reduce = self.p.pick("tf.reduce_mean", "tf.reduce_sum")
        self._step(f"d / (1 + {reduce}(tf.abs(d), {self.axes.index('c')}, True))")

    def _mask(self):
        p, axes = self.p, self._shuffled(self.p.pick(self.tokens + "ec", "ec", "b"))
        keeps = p.numbers.random(self._shape(axes)) < 0.7
        keeps = p.add_input(p.name("keeps"), keeps, "bool", self._traced(axes))
        keeps = _aligned(self._sized(keeps, axes), axes, self.axes)
        self._step(f"tf.where({keeps}, d, tf.cast(1, {self.dtype}))")

    def _move(self):
        axes = self._shuffled(self.axes)
        expression, self.axes = _aligned("d", self.axes, axes), axes
        self._step(expression)

    def _regroup(self):
        self.p.write("    shape = tf.shape(d)")
        self._step("tf.reshape(d, [shape[0] * shape[1], -1])")
        self._step("tf.reshape(d, shape)")
        self.merges = True

    def _mix(self):
        p = self.p
        axis = self.axes.index(p.pick("e", "b"))
        ways = [f"tf.cumsum(d, {axis})", f"d - tf.reduce_mean(d, {axis}, True)"]
        ways += [f"tf.reverse(d, [{axis}])", "tf.reshape(tf.transpose(d), tf.shape(d))"]
        ways.append(f"d + d[{':, ' * axis}:1]")
        if self.sizes["b"] == self.sizes["e"]:
            swapped = self.axes.translate(str.maketrans("be", "eb"))
            ways += [f"d + {_aligned('d', swapped, self.axes)}", _aligned("d", swapped, self.axes)]
        self._step(p.pick(*ways))
        p.unlisted.append("a step that mixes")

    # The routing weights, which have the axes of the tokens, and then `e`.

    def _route(self):
        p, axes = self.p, self.tokens + "e"
        logits = p.numbers.standard_normal(self._shape(axes))
        # Whole numbers tie. Large ones leave all but one share 0.
        logits = p.pick(logits, logits, logits.round(), 1e3 * logits)
        p.add_input("z", logits, self.dtype, self._traced(axes))
        p.write(f"    z = {self._sized('z', axes)}")
        p.write(f"    largest, index = tf.math.top_k(z, {self.sizes['k']})")
        self._step("softmax(largest)", "shares")
        ways = [self._one_hot] * 3 + [self._given_index, self._by_mask, self._scatter]
        p.pick(*ways, *[self._dense_weights] * (not self.tame))()
        if p.chance(0.15):
            self._step("r / (1 + tf.reduce_sum(r * r, -1, True))", "r")
        if p.chance(0.1):
            self.extras.append("tf.reduce_sum(r * r)")

    def _hot(self):
        experts = self.sizes["e"]
        ways = [f"tf.one_hot(index, {experts}, dtype={self.dtype})"] * 2
        ways.append(f"tf.cast(tf.one_hot(tf.cast(index, tf.int64), {experts}), {self.dtype})")
        return self.p.pick(*ways)

    def _one_hot(self, hot=None):
        p = self.p
        equal = f"tf.cast(index[..., None] == tf.range({self.sizes['e']}), {self.dtype})"
        self._step(hot or p.pick(self._hot(), self._hot(), equal), "hot")
        ways = ["tf.reduce_sum(hot * shares[..., None], -2)"] * 2
        ways += ["tf.einsum('...k,...ke->...e', shares, hot)"] * (p.stock_op != "Einsum")
        self._step(p.pick(*ways), "r")

    def _given_index(self):
        """It repeats experts, and names some that do not exist."""
        p, axes = self.p, self.tokens + "k"
        low = p.pick(-1, -1, 0)
        index = p.numbers.integers(low, self.sizes["e"] + 1, self._shape(axes))
        dtype = p.pick("int32", "int64") if low else "uint8"
        p.add_input("given", index, dtype, self._traced(axes))
        p.write(f"    index = {self._sized('given', axes)}")
        self._one_hot(self._hot())

    def _by_mask(self):
        self._step(f"tf.reduce_sum({self._hot()}, -2)", "chosen")
        hidden = f"tf.where(chosen == 0, tf.cast(-np.inf, {self.dtype}), {{}})"
        hidden = self.p.pick(hidden.format("z"), f"z + {hidden.format('tf.zeros_like(z)')}")
        ways = ["softmax(z) * chosen", "tf.where(chosen > 0, softmax(z), tf.zeros_like(z))"]
        self._step(self.p.pick(*ways, f"softmax({hidden})"), "r")

    def _scatter(self):
        p = self.p
        ranges = "".join(f"tf.range(tf.shape(z)[{i}]), " for i in range(len(self.tokens)))
        p.write(f"    *grid, _ = tf.meshgrid({ranges}tf.range({self.sizes['k']}), indexing='ij')")
        p.write("    places = tf.stack([*grid, index], -1)")
        if p.chance(0.3):
            p.write(f"    places = tf.reshape(places, [-1, {len(self.tokens) + 1}])")
            p.write("    shares = tf.reshape(shares, [-1])")
        into = "tf.tensor_scatter_nd_update(tf.zeros_like(z), places, shares)"
        self._step(p.pick("tf.scatter_nd(places, shares, tf.shape(z))", into), "r")

    def _dense_weights(self):
        """They look routed, but may be other than 0 at any expert."""
        p = self.p
        self._step(f"tf.reduce_sum({self._hot()}, -2)", "chosen")
        ways = ["softmax(z) * tf.cast(z >= largest[..., -1:], z.dtype)", "softmax(z * chosen)"]
        ways += ["softmax(tf.where(chosen > 0, z, tf.cast(-1e3, z.dtype)))", "z * (1 - chosen)"]
        ways += ["tf.where(chosen > 0, tf.zeros_like(z), z)", "z * tf.reverse(chosen, [0])"]
        self._step(p.pick(*ways, "z * chosen + 0.5", "z * tf.cast(chosen < 1, z.dtype)"), "r")
        p.unlisted.append("weights that need not be 0")

    # The end.

    def _weigh_and_sum(self):
        p, axes, weights = self.p, self.axes, self.tokens + "e"
        result = self._shuffled(axes.replace("e", ""))
        weighted = f"d * {_aligned('r', weights, axes)}"
        way = p.pick("sum", "sum", "einsum", "before a product")
        if way == "sum":
            self._step(weighted)
            total, result = f"tf.reduce_sum(d, {axes.index('e')})", axes.replace("e", "")
        elif way == "einsum":
            total = f"tf.einsum('{weights},{axes}->{result}', r, d)"
        else:
            self._step(weighted)
            own = self._shuffled("ecm")
            equation = f"{axes},{own}->{result.replace('c', 'm')}"
            total = f"tf.einsum('{equation}', d, {self._kernels(own)})"
            self.sizes["c"] = self.sizes["m"]
            p.unlisted += ["a float16 sum over experts and channels"] * (self.dtype == "f16")
        self.axes = result
        p.assign("y", total, self.dtype)
