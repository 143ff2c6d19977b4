"""Every public name has a docstring with its arguments, its result and an example that runs."""

import doctest
import inspect
import pkgutil
import re

import keras
import pytest

import tf_fused


def is_ours(thing):
    return thing.__module__.startswith("tf_fused.")


def own_methods(cls):
    """The public methods that no class of Keras's has, and so that only we can document."""
    foreign = [base for base in cls.__mro__ if not is_ours(base)]
    for name, method in inspect.getmembers(cls, inspect.isfunction):
        if not name.startswith("_") and not any(hasattr(base, name) for base in foreign):
            yield name, method


def public_names(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from public_names(thing)
        elif callable(thing):
            yield thing, f"{module.__name__}.{name}"
        if inspect.isclass(thing):
            yield from ((x, f"{module.__name__}.{name}.{own}") for own, x in own_methods(thing))


PUBLIC = dict(public_names(tf_fused))
every_public_name = pytest.mark.parametrize("thing", PUBLIC, ids=PUBLIC.values())


def section(thing, title):
    found = re.search(rf"^{title}:\n((?:  .*\n)+)", inspect.cleandoc(thing.__doc__) + "\n", re.M)
    assert found, f"there is no section {title!r}"
    return found[1]


def arguments_of(function):
    """Leaves out `**kwargs`, which in a layer are those of every Keras layer."""
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.name != "self" and x.kind != x.VAR_KEYWORD]


def assert_describes(thing, title, function):
    if not arguments_of(function):
        return
    text = section(thing, title)
    if twin := re.fullmatch(r"  The same as for `([\w.]+)`\.\n", text):
        other = pkgutil.resolve_name(twin[1])
        assert other is not thing
        other = other.__init__ if inspect.isclass(other) else other
        assert arguments_of(other) == arguments_of(function)
    else:
        entries = re.findall(r"^  \*?(\w[\w, ]*):", text, re.M)
        assert ", ".join(entries).split(", ") == arguments_of(function)


def test_functions_layers_and_methods_are_all_found():
    assert {
        "tf_fused.attention",
        "tf_fused.reference.attention",
        "tf_fused.BlockLayout.pack",
        "tf_fused.layers.MixtureOfExperts",
        "tf_fused.layers.MixtureOfExperts.route",
    } <= set(PUBLIC.values())


@every_public_name
def test_the_arguments_and_the_result_are_described(thing):
    is_layer = inspect.isclass(thing) and issubclass(thing, keras.layers.Layer)
    assert_describes(thing, "Args", thing.__init__ if inspect.isclass(thing) else thing)
    if is_layer:
        assert_describes(thing, "Call arguments", thing.call)
    if is_layer or not inspect.isclass(thing):
        section(thing, "Returns")


@every_public_name
def test_the_example_shows_what_it_gives(thing):
    # AutoGraph fails on a function that has a source but no module.
    names = {"__name__": "__main__"}
    example = doctest.DocTestParser().get_doctest(thing.__doc__, names, PUBLIC[thing], None, 0)
    assert any(line.want for line in example.examples), "there is no example with a result"
    assert any(thing.__name__ in line.source for line in example.examples)
    report = []
    # The other tests force the kernels, but a user who types the example has the default.
    with tf_fused.backend("auto"):
        doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert not report, "".join(report)
