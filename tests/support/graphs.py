"""Walks a `GraphDef`."""


def with_callees(nodes, library):
    """The nodes, and those of the functions that they call, once for each call."""
    functions = {function.signature.name: function for function in library.function}
    for node in nodes:
        yield node
        for attr in node.attr.values():
            for callee in (attr.func, *attr.list.func):
                if callee.name:
                    yield from with_callees(functions[callee.name].node_def, library)
