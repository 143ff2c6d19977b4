"""What any pattern may be drawn inside of, and the ways in which its tensors get out."""

# How often each is drawn. The first of a tuple is the innermost.
NESTINGS = {
    (): 24,
    ("function",): 2,
    ("loop",): 2,
    ("cond",): 2,
    ("recompute",): 1,
    ("function", "recompute"): 1,
    ("function", "loop"): 0.4,
    ("cond", "loop"): 0.3,
    ("loop", "function"): 0.3,
    ("cond", "function"): 0.4,
    ("recompute", "function"): 0.3,
}
HOLDERS = ("returned.append({})", "self.saved = {}", "in_closure.append({})", "IN_GLOBAL[0] = {}")


def close(p, nesting, shape, dtype, counter, turns):
    """Calls `site` inside `nesting`, and ends the program.

    `turns` has the arguments that change with a loop's counter `i`, which runs over `counter`.
    """
    names = p.named("argument")
    floats = [x for x in names if p.inputs[x].is_float]
    if "cond" in nesting:
        p.add_input("flag", True, "bool")
    arguments, inner = ", ".join(names), "site"
    body, p.lines = p.lines, []
    p.write(f"def site({arguments}):", *body)
    zeros = f"tf.zeros({shape}, {dtype})"
    for kind in nesting:
        p.write(f"def in_{kind}({arguments}):")
        if kind == "function":
            p.write(f"    return function({inner})({arguments})")
        elif kind == "recompute":
            own = ", ".join(floats)
            p.write(f"    return recompute_grad(lambda {own}: {inner}({arguments}))({own})")
        elif kind == "cond":
            p.write(f"    return tf.cond(flag, lambda: {inner}({arguments}), lambda: {zeros})")
        else:
            changed = ", ".join(turns.get(x, x) for x in names)
            p.write("    def turn(i, y):")
            p.assign("y", f"y + tf.ensure_shape({inner}({changed}), {shape})", dtype, indent=2)
            start, end = counter.start, counter.stop
            p.write(
                "        return i + 1, y",
                f"    start = tf.constant({start}), {zeros}",
                f"    return tf.while_loop(lambda i, y: i < {end}, turn, start, "
                f"maximum_iterations={end})[1]",
            )
        inner = f"in_{kind}"
    p.write(f"return [{inner}({arguments}), *returned]")
    body, p.lines = p.lines, []
    p.write(f"def program(self, {', '.join(p.named('argument'))}):", "    returned = []")
    p.write(*(f"    {line}" for line in body))


def holder(p):
    """A statement that lets the caller reach a tensor. Only a layer keeps one beyond its call."""
    return p.pick(*HOLDERS) if p.as_layer else HOLDERS[0]


def read_idly(p, name):
    """Adds a reader that needs none of the tensor's values. Returns a zero to add, or None."""
    if p.chance(0.5):
        reader = p.pick("tf.reshape({}, [-1])", "tf.reduce_sum({})", "tf.identity({})", "{} * 2")
        p.write(f"    _ = {reader.format(name)}")
        return None
    reader = p.pick("tf.shape({})[0] // 999", "tf.size({}) // 99999", "tf.rank({}) // 9")
    zero = p.name("zero")
    p.write(f"    {zero} = {reader.format(name)}")
    return zero


def with_own_gradient(p, op_type, expression, name):
    """`expression`, which is one op on `name`, with a gradient that is not the stock one."""
    ways = [f"doubling_gradient(lambda {name}: {expression}, {name})"]
    ways.append(f"tf.stop_gradient({expression})")
    # A tape in the same trace does not see an override.
    if not p.as_layer:
        ways += [f"overriding({op_type!r}, lambda: {expression})"] * 3
    return p.pick(*ways)
