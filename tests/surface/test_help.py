"""`help()` gives the equations, every argument, and an example that runs, in every front end."""

import doctest
import inspect
import pydoc
import re

import numpy as np
import pytest
from own_rules import ADABELIEF
from support import python

import steprule
from steprule import Rule, constructors
from steprule.helptext.arguments import UNDESCRIBED

FRONT_ENDS = ("torch", "numpy", "optax", "keras")


def built_in(front_end):
    module = getattr(steprule, front_end)
    public = [getattr(module, name) for name in module.__all__ if name not in ("from_rule", "averaged_params")]
    if front_end == "optax":
        return list(filter(inspect.isfunction, public))
    return [cls for cls in public if hasattr(cls, "rule")]


def documented_arguments(constructor):
    return re.findall(r"^    (\w+): ", inspect.getdoc(constructor).partition("Args:")[2], re.MULTILINE)


def run_example(constructor, **names):
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(constructor))
    exec("".join(example.source for example in examples), names)
    return names


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_every_optimizer_has_whole_help(front_end):
    everything = [*built_in(front_end), getattr(steprule, front_end).from_rule(ADABELIEF)]
    assert len(everything) > len(steprule.RULES)
    for constructor in everything:
        shown = pydoc.render_doc(constructor, renderer=pydoc.plaintext)
        assert "p' = " in shown and UNDESCRIBED not in " ".join(inspect.getdoc(constructor).split())
        arguments = documented_arguments(constructor)
        assert len(arguments) == len(set(arguments))
        assert {*inspect.signature(constructor).parameters, "convention"} - {"options"} <= set(arguments)
        ran = run_example(constructor, rule=ADABELIEF)
        if front_end in ("torch", "keras"):
            assert type(ran["optimizer"]) is constructor
        else:
            assert np.all(ran["weights"] < 1)


def test_our_options_are_listed_where_they_work():
    options = set(constructors.Options.__annotations__)
    assert options <= set(documented_arguments(steprule.torch.AdamW))
    assert options - set(documented_arguments(steprule.numpy.AdamW)) == {"step_in_backward", "norm_group"}


def test_equations_and_defaults_are_the_front_ends_own():
    for constructor, convention in [(steprule.torch.NAdam, "torch"), (steprule.keras.Nadam, "keras")]:
        for line in steprule.recurrence(steprule.RULES["nadam"], convention).splitlines():
            assert line in constructor.__doc__
    assert re.search(r"epsilon: [^:]*Default:\s+1e-07", steprule.keras.Nadam.__doc__)
    assert re.search(r"weight_decay: [^:]*Default:\s+0.0001", steprule.optax.adamaxw.__doc__)
    assert "maximum(" in steprule.optax.amsgrad.__doc__ and "maximum(" not in steprule.optax.adam.__doc__
    assert "With momentum and nesterov:" in steprule.torch.SGD.__doc__
    assert "With momentum and initial" not in steprule.optax.rmsprop.__doc__


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_a_rule_with_its_own_words_and_one_convention(front_end):
    def update(g, h):
        """Scales the gradient."""
        return h.lr * h.alpha * g

    rule = Rule("Scaled", update, defaults={"alpha": 0.5}, conventions={"tf1": {}})
    constructor = getattr(steprule, front_end).from_rule(rule)
    assert constructor.__doc__.startswith("Scales the gradient.")
    assert f"alpha: {UNDESCRIBED} Default: 0.5." in constructor.__doc__
    assert "optimizer" in run_example(constructor, rule=rule)


def test_a_class_writes_its_help_only_when_asked():
    program = """
    import steprule.helptext.page as page
    traced = []
    page.recurrence = lambda *args, **kwargs: traced.append(1) or ""
    import steprule.numpy
    print(bool(traced))
    steprule.numpy.Adam.__doc__
    print(bool(traced))
    """
    assert python(program).split() == ["False", "True"]
