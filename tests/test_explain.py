import re
from pathlib import Path

import numpy as np
import pytest
from recurrences import EXISTS, Recurrence, orthogonalized, rough_gradients, shape_for, with_eps

from steprule import RULES, recurrence
from steprule.cli import main
from steprule.compare import Entrant
from steprule.compare.design.catalogue import built_in


def explain(capsys, *words):
    assert main(["explain", *words]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(("name", "convention"), [(name, each) for name in EXISTS for each in EXISTS[name]])
def test_the_printed_recurrence_computes_the_real_one(name, convention):
    options = {"SGD": {"momentum": 0.9, "nesterov": True}, "RMSprop": {"momentum": 0.9, "centered": True}}.get(name, {})
    given = {"lr": 0.01, "weight_decay": 0.1, **options, **with_eps(name)}
    start = np.ones(shape_for(name, 8))
    rule, reference = RULES[name.lower()], Recurrence(name, start, convention, **given)
    settings = rule.settings(convention, given)
    values = {
        **settings,
        "beta1": 0.9,
        "beta2": 0.99 if name == "Lion" else 0.999,
        "resolution": 0,
        "sqrt": np.sqrt,
        "maximum": np.maximum,
    }
    values |= {"where": np.where, "norm": np.linalg.norm, "minimum": np.minimum, "mean": np.mean}
    values |= {"p": start, **{key: slot.first_value(settings) for key, slot in rule.state.items()}}
    values |= {key: start for key, slot in rule.state.items() if slot.kind == "copy"}
    values |= {"newton_schulz": orthogonalized, "rows": start.shape[0], "columns": start.shape[-1]}
    code = recurrence(rule, convention, ndim=start.ndim, **given).replace("'", "_new")
    for t, g in enumerate(rough_gradients(10, 8).reshape(-1, *start.shape), 1):
        exec(code, values := {**values, "t": t, "g": g})
        values |= {key.removesuffix("_new"): value for key, value in values.items() if key.endswith("_new")}
        np.testing.assert_allclose(values["p"], reference.step(g), rtol=1e-10, atol=1e-15)


def test_conventions_that_agree_share_their_lines(capsys):
    text = explain(capsys, "Nadam")
    assert re.search(r"keras +0.001 +0.9, 0.999 +1e-07 +1 +decoupled", text)
    assert re.findall(r"^  (\S.*):$", text, re.MULTILINE) == [
        "every convention",
        "torch, keras, keras_legacy",
        "optax",
        "tf1",
    ]


def test_one_convention_can_be_picked_where_it_exists(capsys):
    assert "optax" not in explain(capsys, "adamax", "--convention", "keras")
    with pytest.raises(SystemExit, match="It exists in: torch, keras"):
        main(["explain", "adamax", "--convention", "tf1"])


def test_the_docs_hold_the_current_tables(capsys):
    page = (Path(__file__).parents[1] / "docs" / "conventions.md").read_text(encoding="utf-8")
    assert page.endswith(explain(capsys, "all", "--markdown")), "end the page with `steprule explain all --markdown`"


@pytest.mark.parametrize("name", [name for name in built_in() if name not in RULES])
def test_the_other_names_that_compare_takes_are_explained(capsys, name):
    entrant = Entrant(name, name)
    shown = explain(capsys, name, "--convention", "torch")
    assert all(line in shown for line in recurrence(entrant.rule, **entrant.arguments({})).splitlines())
