"""Slots that declare nothing about their precision get the bits that their arithmetic needs."""

import pytest
import torch
from support import VARIANTS, assert_identical, drift, label, randn, run, snapshot

import steprule.torch as optim
from steprule import RULES, Rule, Slot, maximum, minimum, norm, sign, sqrt, where

SHAPE = (4, 128)
DELICATE, SLOW = ({"m"}, set()), ({"m"}, {"m"})
PLAIN = (set(), set())


def moment(new, slot=None):
    """A rule with the one slot `m`, whose new value is `new(m, g, p, h, t)`."""

    def update(g, p, h, t, m):
        m = new(m, g, p, h, t)
        return h.lr * m, m

    return Rule("Moment", update, state={"m": slot or Slot("m")}, defaults={"lr": 1e-3, "beta": 0.9})


def average(m, g, p, h, t):
    return h.beta * m + (1 - h.beta) * g


def demands(rule, **given):
    variant = rule.variant(rule.settings("torch", {"state_dtype": "int8", **given}))
    return variant.delicate, variant.slow


@pytest.mark.parametrize(
    "new",
    [
        average,
        lambda m, g, p, h, t: m + (g - m) * (1 - h.beta),
        lambda m, g, p, h, t: (m + g) / (1 / h.beta),
        lambda m, g, p, h, t: -h.beta * m + g,
        lambda m, g, p, h, t: where(t > 1, h.beta * m + g, g),
        lambda m, g, p, h, t: where(m * g > 0, h.beta, 0.5) * m + g,
        lambda m, g, p, h, t: minimum(maximum(h.beta * m + g, -1), 1),
        lambda m, g, p, h, t: h.beta * minimum(t / 5000, 1) * m + g,
        lambda m, g, p, h, t: h.beta * m + g / norm(m + g) * norm(p) + 0.1 * p,
    ],
    ids=["average", "lerp", "quotient", "alternating", "first step", "gated", "clipped", "warm-up", "norms"],
)
def test_the_bits_follow_the_rate_however_it_is_written(new):
    rule = moment(new)
    assert [demands(rule, beta=beta) for beta in (0.99, 0.995, 0.999, 0.9999)] == [PLAIN, DELICATE, DELICATE, SLOW]


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        pytest.param(lambda m, g, p, h, t: g, PLAIN, id="last gradient"),
        pytest.param(lambda m, g, p, h, t: m + g, SLOW, id="sum"),
        pytest.param(lambda m, g, p, h, t: m + (g - m) / t, SLOW, id="running mean"),
        pytest.param(lambda m, g, p, h, t: m / (1 + abs(g)) + g, SLOW, id="rate from the gradient"),
        pytest.param(lambda m, g, p, h, t: sign(m) * sqrt(abs(m)) + g, SLOW, id="not linear"),
        pytest.param(lambda m, g, p, h, t: (1 - h.lr) * m + g, SLOW, id="rate that a schedule moves"),
        pytest.param(lambda m, g, p, h, t: p - g, SLOW, id="last weight"),
    ],
)
def test_slots_without_a_plain_rate(new, expected):
    assert demands(moment(new), lr=0.5) == expected


def test_a_rate_in_a_tensor_gives_bfloat16():
    assert demands(moment(average), beta=torch.tensor(0.9)) == DELICATE


def test_a_declaration_is_believed():
    assert demands(moment(average, Slot("m", delicate_when=lambda settings: False)), beta=0.9999) == PLAIN


def test_an_error_that_passes_whole_into_a_slow_slot_counts():
    def storm(g, h, m, last):
        m = g + h.beta * (m - last)
        return h.lr * m, m, g

    rule = Rule("Storm", storm, state={"m": Slot("m"), "last": Slot("last")}, defaults={"lr": 1e-3, "beta": 0.995})
    assert demands(rule) == ({"m", "last"}, set())


def amsgrad(g, h, v, peak):
    v = 0.99 * v + 0.01 * g * g
    peak = maximum(peak, v)
    return h.lr * g / sqrt(peak), v, peak


PEAK = Rule("Peak", amsgrad, state={"v": Slot("v", "square"), "peak": Slot("peak", "square")}, defaults={"lr": 1e-3})


def drift_in_8_bits(make, scales=1, **settings):
    compact, plain = torch.zeros(SHAPE), torch.zeros(SHAPE)
    optimizer = make([{"params": [compact], "state_dtype": "int8"}, {"params": [plain]}], **settings)
    for gradient in (randn(3000, *SHAPE) + 0.1 * randn(*SHAPE, seed=1)) * scales:
        compact.grad = plain.grad = gradient
        optimizer.step()
    return drift(compact, plain.numpy(), 0)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (optim.from_rule(moment(average)), {"beta": 0.999}),
        (optim.Lion, {"betas": (0.9, 0.999)}),
        (optim.Adam, {"betas": (0.999, 0.9999)}),
        (optim.Adamax, {"betas": (0.999, 0.9999)}),
    ],
    ids=label,
)
def test_a_slow_moment_does_not_drift(make, settings):
    assert drift_in_8_bits(make, **settings) < 0.04


def test_a_running_maximum_does_not_drift():
    assert drift_in_8_bits(optim.from_rule(PEAK), torch.logspace(-5, 0, 128)) < 0.02


def test_state_follows_the_rate_and_resumes(backend):
    weight = randn(*SHAPE).to(backend)
    optimizer = optim.Lion([weight], state_dtype="int8")
    for beta, key in [(0.99, "exp_avg_codes"), (0.999, "exp_avg"), (0.99, "exp_avg_codes")]:
        optimizer.param_groups[0]["betas"] = (0.9, beta)
        run(optimizer, 2)
        assert optimizer.state[weight].keys() & {"exp_avg", "exp_avg_codes"} == {key}
        resumed = optim.Lion([weight.clone()])
        resumed.load_state_dict(optimizer.state_dict())
        assert_identical(snapshot(resumed), snapshot(optimizer))


def test_a_slow_moment_that_was_stored_in_8_bits_is_converted():
    source = optim.Lion([randn(*SHAPE)], state_dtype="int8")
    (weight,) = run(source, 5)
    saved, decoded = source.state_dict(), source.plain_state_dict()["state"][0]
    saved["param_groups"][0]["betas"] = (0.9, 0.999)
    target = optim.Lion([weight])
    target.load_state_dict(saved)
    assert_identical(target.state[weight]["exp_avg"], decoded["exp_avg"].bfloat16())


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_a_very_slow_moment_is_float32_and_converts_both_ways(backend, state_dtype):
    compact, plain = (optim.Lion([randn(*SHAPE).to(backend)], betas=(0.9, 0.9999)) for _ in range(2))
    compact.param_groups[0]["state_dtype"] = state_dtype
    (weight,), (other,) = run(compact, 3), run(plain, 3)
    torch.testing.assert_close(compact.state[weight]["exp_avg"], plain.state[other]["exp_avg"])
    for beta, is_float32 in [(0.99, False), (0.9999, True)]:
        compact.param_groups[0]["betas"] = plain.param_groups[0]["betas"] = (0.9, beta)
        run(compact, 1), run(plain, 1)
        assert any(x.ndim == 2 and x.nbytes == weight.nbytes for x in compact.state[weight].values()) == is_float32
    assert drift(compact.state[weight]["exp_avg"], plain.state[other]["exp_avg"].cpu().numpy(), 0) < 0.1


def centered(g, h, m, v):
    m, v = 0.99 * m + 0.01 * g, 0.99 * v + 0.01 * g * g
    return h.lr * g / (sqrt(maximum(v - m * m, 0)) + 1e-8), m, v


@pytest.mark.parametrize("cancels", [None, "v"])
def test_a_variance_without_a_floor_stays_in_float32(cancels):
    state = {"m": Slot("m", cancels=cancels), "v": Slot("v", "square")}
    rule = Rule("Centered", centered, state=state, defaults={"lr": 1e-3})
    assert demands(rule) == ({"m", "v"}, {"m", "v"})
    assert drift_in_8_bits(optim.from_rule(rule), torch.logspace(-2, 0, 128)) < 1e-5


def test_a_difference_inside_a_slots_own_average_needs_no_more_bits():
    def belief(g, h, m, s):
        m = 0.9 * m + 0.1 * g
        s = s + 0.001 * ((g - m) ** 2 - s)
        return h.lr * m / (sqrt(s) + 1e-8), m, s

    assert demands(Rule("Belief", belief, state={"m": Slot("m"), "s": Slot("s", "square")})) == PLAIN


def test_a_moment_of_differences_is_not_8_bits():
    def storm(g, h, m, last):
        m = g + 0.9 * (m - last)
        return h.lr * m, m, g

    rule = Rule("Storm", storm, state={"m": Slot("m"), "last": Slot("last")}, defaults={"lr": 1e-3})
    assert demands(rule) == ({"m", "last"}, set())
    assert drift_in_8_bits(optim.from_rule(rule)) < 0.02


@pytest.mark.parametrize(("name", "settings"), [each for each in VARIANTS if "betas" not in each[1]], ids=label)
def test_no_built_in_rule_is_taken_for_slow(name, settings):
    assert not demands(RULES[name.lower()], **settings)[1]
