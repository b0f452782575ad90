"""Settings as they come from configs, other optimizers and edits between steps."""

import copy
import io

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from recurrences import EXISTS
from support import NAMES, assert_identical, parameters, randn, run, stateful

import steprule.torch as optim


def safely_reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("options", [{}, {"convention": "keras", "state_dtype": "bfloat16", "accumulate": 2}], ids=str)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "NAdamax"])
def test_an_optimizer_is_rebuilt_from_its_defaults(name, options):
    if "keras" not in EXISTS[name]:
        options = {**options, "convention": "torch"}
    first = getattr(optim, name)([randn(3, 2)], lr=0.25, **options, **stateful(name))
    second = type(first)([randn(3, 2)], **first.defaults)
    assert second.defaults == first.defaults
    assert_identical(run(second, 4), run(first, 4))


CONFIGS = {
    "OmegaConf": lambda: dict(OmegaConf.create({"lr": 0.5, "betas": [0.5, 0.75], "amsgrad": True})),
    "NumPy scalars": lambda: {"lr": np.float64(0.5), "betas": (np.float32(0.5), 0.75), "amsgrad": np.True_},
    "NumPy arrays": lambda: {"lr": np.array(0.5), "betas": np.array([0.5, 0.75]), "amsgrad": True},
}


@pytest.mark.parametrize("place", ["constructor", "group", "edit", "torch's checkpoint"])
@pytest.mark.parametrize("config", CONFIGS)
def test_foreign_values_give_a_checkpoint_that_loads_safely(config, place):
    settings = CONFIGS[config]()
    group = {"params": [(np.str_("w"), randn(3))], "notes": OmegaConf.create({"tags": ["a"]})}
    optimizer = optim.Adam(
        [group | (settings if place == "group" else {})], **settings if place == "constructor" else {}
    )
    if place == "edit":
        optimizer.step()
        optimizer.param_groups[0].update(settings)
    if place == "torch's checkpoint":
        theirs = torch.optim.Adam([randn(3)])
        theirs.param_groups[0].update(settings)
        optimizer.load_state_dict(theirs.state_dict())
    plain = optim.Adam([randn(3)], lr=0.5, betas=(0.5, 0.75), amsgrad=True)
    assert_identical(run(optimizer, 2), run(plain, 2))
    (saved,) = safely_reloaded(optimizer.state_dict())["param_groups"]
    assert (saved["lr"], tuple(saved["betas"]), saved["param_names"]) == (0.5, (0.5, 0.75), ["w"])


def test_a_schedulers_checkpoint_loads_safely_after_a_numpy_rate():
    scheduler = optim.lr_scheduler.StepLR(optim.SGD([randn(3)], lr=np.float64(0.5)), 1)
    assert safely_reloaded(scheduler.state_dict())["base_lrs"] == [0.5]


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_a_group_may_have_a_negative_rate(name):
    results = []
    for module in (optim, torch.optim):
        optimizer = getattr(module, name)([{"params": [randn(3)], "lr": -0.1}])
        optimizer.add_param_group({"params": [randn(4)], "lr": torch.tensor(-0.2)})
        optimizer.load_state_dict(optimizer.state_dict())
        results.append(run(optimizer, 3))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "edits",
    [
        [{"lr": 9.0}, {"lr": float("nan")}],
        [{"betas": (0.1, 0.1), "eps": -1.0}, {}],
        [{"weight_decay": 9.0, "maximize": True, "eps": -1.0}, {}],
    ],
    ids=str,
)
def test_good_edits_made_with_a_refused_one_are_undone_with_it(edits):
    optimizer, twin = (optim.AdamW([{"params": [randn(3)]}, {"params": [randn(4)]}]) for _ in range(2))
    run(optimizer, 1)
    for group, edit in zip(optimizer.param_groups, edits, strict=True):
        group.update(edit)
    with pytest.raises(ValueError, match="Invalid"):
        optimizer.step()
    for group in optimizer.param_groups:
        group.update(optimizer.defaults)
    assert_identical(run(optimizer, 2, start=1), run(twin, 3))


GROUP_EDITS = {
    "reverse": lambda o: o.param_groups.reverse(),
    "remove the first": lambda o: o.state.pop(o.param_groups.pop(0)["params"][0]),
    "insert one": lambda o: o.param_groups.insert(0, {"params": [], **o.defaults}),
    "rebuild": lambda o: setattr(o, "param_groups", [{"params": parameters(o), **o.defaults}]),
}


@pytest.mark.parametrize("edit", GROUP_EDITS)
@pytest.mark.parametrize("reload", [False, True])
def test_an_open_window_survives_edits_to_the_groups(edit, reload):
    weights = [torch.zeros(()), torch.zeros(())]
    optimizer, seen = optim.SGD([{"params": [weight]} for weight in weights], lr=1.0, accumulate=3), []
    for weight in weights:
        weight.grad = torch.ones(())
    for call in range(6):
        if call == 2:
            GROUP_EDITS[edit](optimizer)
        if reload:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        optimizer.step()
        seen.append(weights[1].item())
    assert seen == [0, 0, -1, -1, -1, -2]


def test_accumulation_cannot_be_turned_off_inside_a_window():
    optimizer, twin = (optim.Adam([randn(3)], accumulate=3) for _ in range(2))
    run(optimizer, 2), run(twin, 2)
    optimizer.param_groups[0]["accumulate"] = 1
    with pytest.raises(ValueError, match=r"call flush\(\)"):
        optimizer.step()
    optimizer.param_groups[0]["accumulate"] = 3
    for each in (optimizer, twin):
        each.flush()
        each.param_groups[0]["accumulate"] = 1
    assert_identical(run(optimizer, 1), run(twin, 1))


def test_a_checkpoint_without_accumulation_ends_an_open_window():
    optimizer, plain = optim.Adam([randn(3)], accumulate=3), optim.Adam([randn(3)])
    run(optimizer, 2)
    optimizer.load_state_dict(plain.state_dict())
    assert_identical(run(optimizer, 2), run(plain, 2))


def test_a_checkpoint_brings_its_form_to_an_optimizer_that_has_stepped():
    source, target = optim.Adam([randn(3)], eps=0.5, eps_at="inside"), optim.Adam([randn(3)], eps=0.5)
    target.step()
    target.load_state_dict(source.state_dict())
    assert_identical(run(target, 2), run(source, 2))
