import numpy as np
import pytest
import torch
from recurrences import ALL, EXISTS, Recurrence, falling_rate, rough_gradients, shape_for, with_eps
from support import NAMES, label

import steprule
import steprule.numpy
import steprule.torch as optim

OPTIONS = {
    "SGD": [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}],
    "RMSprop": [{}, {"momentum": 0.9, "centered": True}],
    "Adam": [{}, {"amsgrad": True, "betas": (0.9, 0.95)}],
    "Ftrl": [{}, {"learning_rate_power": -0.3, "l1_regularization_strength": 0.01, "l2_regularization_strength": 2}],
    "ScheduleFreeAdamW": [{}, {"warmup_steps": 20, "betas": (0.8, 0.9)}],
    "Muon": [{}, {"nesterov": False, "momentum": 0.8, "ns_steps": 3}],
}
CASES = [
    (name, convention, options)
    for name in EXISTS
    for convention in EXISTS[name]
    for options in OPTIONS.get(name, [{}])
    if not (convention == "tf1" and "amsgrad" in options)
]


@pytest.mark.parametrize(("name", "convention", "options"), CASES, ids=label)
def test_matches_the_recurrence_under_a_falling_rate_and_a_visible_epsilon(name, convention, options):
    settings = {**options, "weight_decay": 0.01, "convention": convention, **with_eps(name)}
    weights = np.linspace(-1, 1, 38).reshape(shape_for(name, 38))
    reference = Recurrence(name, weights, **settings)
    optimizer = getattr(steprule.numpy, name)([weights], lr=falling_rate, **settings)
    for step, gradient in enumerate(rough_gradients(200, 38).reshape(-1, *weights.shape)):
        optimizer.step([gradient])
        reference.step(gradient, falling_rate(step))
    np.testing.assert_allclose(weights, reference.p, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "convention", "expected"),
    [
        ("SGD", "keras", {"lr": 1e-2, "decoupled_weight_decay": True}),
        ("Adagrad", "keras", {"lr": 1e-3, "eps": 1e-7, "initial_accumulator_value": 0.1}),
        ("Adagrad", "tf1", {"lr": None, "eps": 0}),
        ("RMSprop", "optax", {"lr": None, "alpha": 0.9, "eps": 1e-8}),
        ("RMSprop", "tf1", {"eps": 1e-10}),
        ("RMSprop", "textbook", {"lr": 1e-3, "alpha": 0.9, "eps": 1e-7}),
        ("Adam", "tf1", {"lr": 1e-3, "eps": 1e-8}),
        ("AdamW", "keras", {"weight_decay": 4e-3}),
        ("AdamW", "optax", {"weight_decay": 1e-4}),
        ("Adamax", "keras_legacy", {"lr": 1e-3, "eps": 1e-7}),
        ("NAdam", "keras", {"lr": 1e-3, "eps": 1e-7, "momentum_decay": 1}),
        ("NAdam", "keras_legacy", {"momentum_decay": 4e-3}),
        ("NAdamax", "torch", {"lr": 2e-3, "eps": 1e-8, "momentum_decay": 4e-3}),
    ],
    ids=label,
)
def test_defaults(name, convention, expected):
    assert expected.items() <= steprule.RULES[name.lower()].defaults(convention).items()


def test_a_value_that_equals_torchs_default_still_counts_as_given():
    group = optim.NAdam([torch.ones(1)], 2e-3, convention="keras").param_groups[0]
    assert (group["lr"], group["eps"]) == (2e-3, 1e-7)


def test_a_group_with_its_own_convention_takes_that_conventions_defaults():
    groups = [{"params": [torch.ones(1)]}, {"params": [torch.ones(1)], "convention": "keras"}]
    settings = [(group["lr"], group["alpha"]) for group in optim.RMSprop(groups, lr=0.5).param_groups]
    assert settings == [(0.5, 0.99), (0.5, 0.9)]


@pytest.mark.parametrize(("name", "convention"), [(n, c) for n in NAMES for c in (*ALL, "jax") if c not in EXISTS[n]])
def test_a_pair_that_does_not_exist_lists_those_that_do(name, convention):
    with pytest.raises(ValueError, match=f"{convention}.*{', '.join(EXISTS[name])}$"):
        getattr(optim, name)([torch.ones(1)], lr=0.1, convention=convention)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Adam", {"convention": "optax"}, "no default learning rate"),
        ("Adam", {"convention": "tf1", "amsgrad": True}, "AMSGrad does not exist"),
        ("NAdam", {"convention": "tf1", "momentum_decay": 0.1}, "no momentum schedule"),
        ("Adam", {"eps_at": "nowhere"}, "Invalid eps_at"),
    ],
    ids=label,
)
def test_settings_that_a_convention_lacks(name, settings, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)([torch.ones(1)], **settings)


def test_textbook_adamax_has_no_epsilon_and_no_nan(backend):
    weight = torch.ones(2, dtype=torch.float64, device=backend)
    weight.grad = weight.new_tensor([0, 1e-30])
    optim.Adamax([weight], lr=0.25, convention="textbook").step()
    assert weight.tolist() == pytest.approx([1, 0.75])
