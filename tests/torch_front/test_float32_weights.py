"""float32_state_dict and load_float32_state_dict."""

import copy

import pytest
import torch
from support import NAMES, assert_identical, randn, run, snapshot, stateful, true_weight
from torch import nn

import steprule.torch as optim

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


class Tied(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.norm, self.head = nn.Embedding(6, 128), nn.BatchNorm1d(128), nn.Linear(128, 6)
        self.head.weight = self.embedding.weight
        self.norm.running_mean.normal_()
        self.note = f"seed {seed}"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def layer(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.Linear(128, 4).to(dtype)


def run_on_signs(optimizer, steps):
    """Every dtype holds these gradients exactly."""
    for step in range(steps):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = randn(*param.shape, seed=step).sign().to(param.dtype)
        optimizer.step()


@halves
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_the_export_has_the_remainders_and_loads_back_exactly(dtype, state_dtype):
    model, other = layer(dtype), layer(dtype, seed=1)
    optimizer, resumed = (optim.AdamW(each.parameters(), state_dtype=state_dtype) for each in (model, other))
    run(optimizer, 3)
    run(resumed, 1)
    exported = optimizer.float32_state_dict(model)
    assert_identical(exported["weight"], true_weight(optimizer, model.weight).float())
    assert not torch.equal(exported["weight"], model.weight.float())

    resumed.load_state_dict(optimizer.state_dict())
    resumed.state[other.weight]["weight_remainder"].zero_()
    resumed.load_float32_state_dict(other, exported)
    for each in (optimizer, resumed):
        run(each, 2, start=3)
    assert_identical(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize(
    ("name", "settings"), [*((name, stateful(name)) for name in NAMES), ("SGD", {"momentum": 0.9, "dampening": 0.5})]
)
def test_a_run_from_loaded_weights_follows_the_float32_run(name, settings):
    wide, model = layer(), layer(torch.bfloat16, seed=1)
    listed = optim.muon_groups if name == "Muon" else list
    expected, loading, optimizer = (
        getattr(optim, name)(listed(each.parameters()), **settings) for each in (wide, model, model)
    )
    loading.load_float32_state_dict(model, layer(seed=2).state_dict())
    loading.load_float32_state_dict(model, wide.state_dict())
    # A checkpoint from before the first step is complete too.
    optimizer.load_state_dict(loading.state_dict())
    for each in (expected, optimizer):
        run_on_signs(each, 3)
    torch.testing.assert_close(optimizer.float32_state_dict(model), wide.state_dict(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "rtol", "atol"),
    [
        (torch.bfloat16, None, 0, 0),
        (torch.float16, None, 0, 2.0**-40),
        (torch.bfloat16, "int8", 2.0**-15, 0),
        (torch.float16, "int8", 2.0**-18, 2.0**-32),
    ],
)
def test_how_much_of_a_loaded_weight_is_kept(dtype, state_dtype, rtol, atol):
    values = randn(4, 128) * torch.logspace(-9, 3, 128)
    values[0, :4] = torch.tensor([0.0, torch.inf, -torch.inf, torch.nan])
    model = layer(dtype)
    model.weight.data = model.weight.data.t().contiguous().t()
    optimizer = optim.Adam(model.parameters(), state_dtype=state_dtype)
    optimizer.load_float32_state_dict(model, {"weight": values, "bias": torch.zeros(4, dtype=torch.float64)})
    exported = optimizer.float32_state_dict(model)["weight"]
    torch.testing.assert_close(exported, values, rtol=rtol, atol=atol, equal_nan=True)
    assert_identical(model.weight.detach(), values.to(dtype))


def test_tied_weights_buffers_and_parameters_without_a_remainder():
    start, model = Tied().state_dict(), Tied(seed=1).bfloat16()
    start["norm.weight"] = randn(128)
    model.norm.weight.requires_grad_(False)
    optimizer = optim.AdamW([model.embedding.weight, *model.norm.parameters()])
    # safetensors keeps one name of a tied weight.
    optimizer.load_float32_state_dict(model, {name: start[name] for name in start if name != "embedding.weight"})
    assert model.norm.weight not in optimizer.state and model.head.bias not in optimizer.state

    exported = optimizer.float32_state_dict(model)
    assert list(exported) == list(start) and exported._metadata == start._metadata
    assert exported["head.weight"] is exported["embedding.weight"] and exported["_extra_state"] == "seed 0"
    for name in ("head.weight", "norm.num_batches_tracked"):
        assert_identical(exported[name], start[name])
    for name in ("norm.weight", "norm.running_mean", "head.bias"):
        assert_identical(exported[name], start[name].bfloat16().float())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_export_of_an_unstepped_model_is_a_copy(dtype):
    model = layer(dtype)
    optimizer = optim.Adam(model.parameters())
    exported = optimizer.float32_state_dict(model)
    expected = model.weight.detach().to(torch.promote_types(dtype, torch.float32), copy=True)
    assert not optimizer.state and not exported["weight"].requires_grad
    run(optimizer, 1)
    assert_identical(exported["weight"], expected)


def test_two_optimizers_load_one_model_even_at_a_tie():
    model = layer(torch.bfloat16)
    start = {"weight": torch.full((4, 128), 1 + 2.0**-8), "bias": torch.full((4,), 1 + 2.0**-8)}
    optimizers = {"weight": optim.Muon([model.weight]), "bias": optim.AdamW([model.bias])}
    for optimizer in optimizers.values():
        optimizer.load_float32_state_dict(model, start)
    assert_identical({name: each.float32_state_dict(model)[name] for name, each in optimizers.items()}, start)


def test_a_compiled_model_has_its_own_names():
    model, start = layer(torch.bfloat16), layer(seed=1).state_dict()
    compiled, optimizer = torch.compile(model, backend="eager"), optim.SGD(model.parameters())
    optimizer.load_float32_state_dict(compiled, {f"_orig_mod.{name}": value for name, value in start.items()})
    assert_identical(optimizer.float32_state_dict(model), start)
    assert_identical(optimizer.float32_state_dict(compiled)["_orig_mod.bias"], start["bias"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("head.bias"), r"missing \['head.bias'\]"),
        (lambda weights: weights.update(other=randn(1)), r"unknown \['other'\]"),
        (lambda weights: weights.update({"head.bias": randn(7)}), r"head.bias.*shape \(7,\)"),
        (lambda weights: weights.update({"head.bias": [0.0] * 6}), "must be a tensor"),
        (lambda weights: weights.update({"head.bias": torch.arange(6)}), "dtype torch.int64"),
        (lambda weights: weights.update({"head.bias": randn(6).to("meta")}), "meta"),
        (lambda weights: weights.update({"head.bias": randn(6).to_sparse()}), "layout"),
        (lambda weights: weights.update({"head.weight": randn(6, 128)}), "tied"),
    ],
)
def test_bad_weights_change_nothing(edit, message):
    model, weights = Tied().bfloat16(), Tied(seed=1).state_dict()
    optimizer = optim.Adam(model.parameters())
    run(optimizer, 1)
    before = copy.deepcopy((snapshot(optimizer), list(model.buffers())))
    edit(weights)
    with pytest.raises(ValueError, match=message):
        optimizer.load_float32_state_dict(model, weights)
    assert_identical((snapshot(optimizer), list(model.buffers())), before)
    assert model.note == "seed 0"


def test_a_model_that_would_lose_its_remainders_is_refused():
    model = layer(torch.bfloat16)
    optimizer = optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="none of this model's parameters"):
        optimizer.float32_state_dict(copy.deepcopy(model))
    model.register_state_dict_post_hook(lambda _, entries, *rest: entries.update(bias=entries["bias"].clone()))
    with pytest.raises(ValueError, match="replaces 'bias'"):
        optimizer.float32_state_dict(model)


def averaging_runs(name, dtype, **settings):
    wide, model = layer(), layer(dtype)
    expected, optimizer = (getattr(optim, name)(each.parameters(), **settings) for each in (wide, model))
    optimizer.load_float32_state_dict(model, wide.state_dict())
    for each in (expected, optimizer):
        run_on_signs(each, 5)
    return wide, expected, model, optimizer


@halves
def test_asgds_average_is_exported_in_full(dtype):
    wide, expected, model, optimizer = averaging_runs("ASGD", dtype, t0=1)
    with expected.averaged_weights(), optimizer.averaged_weights():
        torch.testing.assert_close(optimizer.float32_state_dict(model), wide.state_dict(), rtol=1e-6, atol=1e-7)
        with pytest.raises(RuntimeError, match="hold their average"):
            optimizer.load_float32_state_dict(model, wide.state_dict())


@halves
def test_schedule_frees_average_is_exported_in_full_after_eval(dtype):
    wide, expected, model, optimizer = averaging_runs("ScheduleFreeAdamW", dtype)
    with optimizer.averaged_weights(), pytest.raises(RuntimeError, match=r"call eval\(\)"):
        optimizer.float32_state_dict(model)
    expected.eval()
    optimizer.eval()
    for each in (wide, model):
        each.weight.data[0] = 0.5
    torch.testing.assert_close(optimizer.float32_state_dict(model), wide.state_dict(), rtol=1e-6, atol=1e-7)


def test_the_moving_average_is_exported_in_full():
    model = nn.Linear(8, 4).bfloat16()
    optimizer = optim.AdamW(model.parameters(), lr=1e-4, ema_decay=0.9)
    run(optimizer, 5)
    with optimizer.averaged_weights():
        exported = optimizer.float32_state_dict(model)["weight"]
    assert torch.equal(exported, optimizer.state[model.weight]["weight_average"])
    assert not torch.equal(exported, exported.bfloat16().float())
