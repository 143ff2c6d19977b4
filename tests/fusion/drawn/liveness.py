"""Finds which ops must run to give some tensors of a graph, inside called functions too."""

_BODIES = {"PartitionedCall": ["f"], "If": ["then_branch", "else_branch"], "While": ["body"]}
# It has state, so it runs even if nothing reads it.
_ALWAYS_RUNS = "RandomUniform"


def live_op_types(graph_def, tensors):
    functions = {x.signature.name: x for x in graph_def.library.function}
    types = set()

    def walk(nodes, roots):
        """Returns the names that were reached and are no nodes: a function's arguments."""
        nodes = {x.name: x for x in nodes}
        pending = [*roots, *(x.name for x in nodes.values() if x.op == _ALWAYS_RUNS)]
        seen, arguments = set(), set()
        while pending:
            if (tensor := pending.pop()) in seen:
                continue
            seen.add(tensor)
            name, *output = tensor.lstrip("^").split(":")
            if name not in nodes:
                arguments.add(name)
                continue
            node = nodes[name]
            types.add(node.op)
            pending += node.input
            kind = node.op.removeprefix("Stateless").removeprefix("Stateful")
            wanted = set() if tensor.startswith("^") else {int(output[-1]) if output else 0}
            for attribute in _BODIES.get(kind, ()):
                enter(functions[node.attr[attribute].func.name], wanted, kind == "While")
        return arguments

    def enter(function, wanted, repeats):
        signature = function.signature
        results = [function.ret[signature.output_arg[i].name] for i in wanted]
        arguments = walk(
            function.node_def, [*results, *map("^{}".format, function.control_ret.values())]
        )
        # What one turn of a loop reads, the turn before must have made.
        read = {i for i, x in enumerate(signature.input_arg) if x.name in arguments}
        if repeats and not read <= wanted:
            enter(function, wanted | read, repeats)

    walk(graph_def.node, tensors)
    return types
