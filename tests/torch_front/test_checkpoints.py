import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from support import NAMES, VARIANTS, assert_identical, label, parameters, randn, run, snapshot, stateful, suited

import steprule.torch as optim

FORMATS = [
    (torch.float32, None),
    (torch.float32, "bfloat16"),
    (torch.float32, "int8"),
    (torch.bfloat16, None),
    (torch.bfloat16, "int8"),
    (torch.float16, "bfloat16"),
]


def weights(dtype=torch.float32, name=None):
    return [suited(name, randn(*shape, dtype=dtype)) for shape in ((3, 128), (4100,), (5,))]


def through_disk(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(source, cls, checkpoint=None, **settings):
    target = cls([param.clone() for param in parameters(source)], **settings)
    target.load_state_dict(through_disk(checkpoint or source.state_dict()))
    return target


@pytest.mark.parametrize("modules", [(optim, torch.optim), (torch.optim, optim)], ids=["to torch", "from torch"])
@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=label)
def test_both_ways(name, settings, modules):
    source = getattr(modules[0], name)(weights(torch.float64), **settings)
    run(source, 4)
    target = resumed(source, getattr(modules[1], name))
    torch.testing.assert_close(run(target, 4, start=4), run(source, 4, start=4))


@pytest.mark.parametrize(("dtype", "state_dtype"), FORMATS, ids=str)
@pytest.mark.parametrize(("name", "accumulate"), [("NAdam", 1), ("SGD", 1), ("NAdam", 3), ("Muon", 1), ("Muon", 3)])
def test_every_format_resumes_bit_for_bit_even_inside_a_window(name, accumulate, dtype, state_dtype):
    source = getattr(optim, name)(
        weights(dtype, name), state_dtype=state_dtype, accumulate=accumulate, **stateful(name)
    )
    run(source, 5)
    target = resumed(source, type(source))
    run(source, 5, start=5), run(target, 5, start=5)
    assert_identical(snapshot(target), snapshot(source))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_muon_keeps_a_count_in_the_convention_that_needs_one(state_dtype):
    source = optim.Muon(weights(name="Muon"), convention="optax", lr=0.01, state_dtype=state_dtype)
    run(source, 3)
    target = resumed(source, optim.Muon, convention="optax", lr=0.01)
    assert_identical(run(target, 2, start=3), run(source, 2, start=3))
    assert [state["step"] for state in target.plain_state_dict()["state"].values()] == [5, 5, 5]


def test_a_live_state_dict_is_copied():
    source, target = optim.Adam(weights(torch.bfloat16)), optim.Adam(weights(torch.bfloat16))
    run(source, 2)
    before = snapshot(source)
    target.load_state_dict(source.state_dict())
    assert_identical(snapshot(target)[1], before[1])
    run(target, 2)
    assert_identical(snapshot(source), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
@pytest.mark.parametrize("name", NAMES)
def test_a_copy_steps_alone(name, duplicate):
    source = getattr(optim, name)(weights(name=name), max_grad_norm=1.0, **stateful(name))
    run(source, 2)
    before, twin = snapshot(source), duplicate(source)
    run(twin, 2, start=2)
    assert_identical(snapshot(source), before)
    assert_identical(parameters(twin), run(source, 2, start=2))
    twin.add_param_group({"params": [randn(2, 2)]})


def test_compact_state_stays_compact_on_disk():
    optimizer = optim.AdamW([randn(512, 512, dtype=torch.bfloat16)], state_dtype="int8")
    run(optimizer, 1)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) / 512**2 < 3.13


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "AdamW", "Adamax", "NAdam", "Muon"])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_plain_state_goes_into_compact_state_and_back_to_torch(name, state_dtype):
    source = getattr(torch.optim, name)(weights(name=name), **stateful(name))
    run(source, 20)
    compact = resumed(source, getattr(optim, name), state_dtype=state_dtype)
    assert all(value.itemsize < 4 for value in compact.state[parameters(compact)[1]].values() if value.numel() == 4100)
    target = resumed(compact, type(source), compact.plain_state_dict())
    start = torch.cat([param.flatten() for param in parameters(source)])
    ends = [torch.cat([param.flatten() for param in run(each, 3, start=20)]) for each in (source, compact, target)]
    assert max((end - ends[0]).norm() for end in ends) < 0.04 * (ends[0] - start).norm()


def test_blocks_follow_a_weight_into_another_layout():
    source = optim.Adam([randn(4, 8, 4, 4)], state_dtype="int8")
    run(source, 5)
    target = optim.Adam([randn(4, 8, 4, 4).contiguous(memory_format=torch.channels_last)], state_dtype="int8")
    target.load_state_dict(source.state_dict())
    expected, actual = (each.plain_state_dict()["state"][0]["exp_avg"] for each in (source, target))
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_plain_state_refuses_to_drop_an_open_window():
    optimizer = optim.Adam(weights(), accumulate=2)
    run(optimizer, 1)
    with pytest.raises(ValueError, match="flush"):
        optimizer.plain_state_dict()


def test_a_checkpoint_from_torch_leaves_our_own_options_on():
    target = resumed(torch.optim.Adam(weights(), lr=0.5), optim.Adam, max_grad_norm=2.0, accumulate=3)
    assert [target.param_groups[0][key] for key in ("lr", "max_grad_norm", "accumulate")] == [0.5, 2.0, 3]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda c: c["state"][1].update(exp_avg=torch.zeros(8)), r"parameter 1 of group 0.*\(8,\), not \(4100,\)"),
        (lambda c: c["state"][2].pop("exp_avg_sq"), "parameter 2 of group 0.*no 'exp_avg_sq'"),
        (lambda c: c["state"][2].pop("mu_product"), "no 'mu_product'"),
        (lambda c: c["state"][2].update(step="7"), "one number"),
        (lambda c: c["state"][2].update(step=-1), "step count is -1"),
        (lambda c: c["state"].update({2: 5}), "must be a dict, not int"),
        (lambda c: c["param_groups"][0].update(convention="keras"), "'keras'.*'torch'"),
        (lambda c: c["param_groups"][0].update(format_version=2), "version 2"),
        (lambda c: c["param_groups"][0].update(betas=(2.0, 0.9)), "Invalid beta"),
        (lambda c: c["param_groups"][0].pop("momentum_decay"), "not from NAdam"),
        (lambda c: c["param_groups"][0]["params"].pop(), "doesn't match the size"),
        (lambda c: c["param_groups"].pop(), "different number of parameter groups"),
        (lambda c: c.pop("state"), "must be a dict with"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(damage, message):
    source, target = optim.NAdam(weights(), lr=0.5), optim.NAdam(weights())
    run(source, 1), run(target, 3)
    before, checkpoint = snapshot(target), copy.deepcopy(source.state_dict())
    damage(checkpoint)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(checkpoint)
    assert_identical(snapshot(target), before)
    assert target.param_groups[0]["lr"] == 2e-3


def test_a_checkpoint_from_torch_counts_as_the_torch_convention():
    with pytest.raises(ValueError, match=r"'torch'.*'keras'"):
        resumed(torch.optim.Adam(weights()), optim.Adam, convention="keras")


def test_short_block_scales_are_refused():
    source = optim.Adam(weights(), state_dtype="int8")
    run(source, 1)
    checkpoint = copy.deepcopy(source.state_dict())
    checkpoint["state"][1]["exp_avg_scale"] = torch.zeros(3)
    with pytest.raises(ValueError, match="exp_avg_scale"):
        source.load_state_dict(checkpoint)


@pytest.mark.parametrize("case", range(len(FORMATS)))
def test_format_version_1_still_loads(case):
    """Each case has weights, a checkpoint from inside a window, and the weights and plain state 3 calls later."""
    saved = torch.load(Path(__file__).with_name("checkpoints_v1.pt"), weights_only=True)[case]
    optimizer = optim.NAdam([saved["weight"]])
    optimizer.load_state_dict(saved["checkpoint"])
    torch.testing.assert_close(run(optimizer, 3, start=5)[0], saved["later"], rtol=0.01, atol=0.01)
    torch.testing.assert_close(optimizer.plain_state_dict()["state"], saved["later_state"], rtol=0.1, atol=0.02)


def test_a_new_optimizer_has_every_key_that_a_distributed_checkpoint_will_hold():
    fresh, used = (optim.Adagrad(weights(torch.bfloat16), accumulate=3) for _ in range(2))
    run(used, 2)
    assert fresh.param_groups[0].keys() == used.param_groups[0].keys()
    assert fresh.state_dict()["state"][0].keys() == used.state_dict()["state"][0].keys()


@pytest.mark.parametrize(
    ("name", "absent"),
    [
        ("SGD", ["nesterov"]),
        ("Adagrad", ["eps", "initial_accumulator_value"]),
        ("RMSprop", ["momentum", "centered"]),
        ("Adam", ["amsgrad", "decoupled_weight_decay"]),
        ("AdamW", ["decoupled_weight_decay"]),
        ("NAdam", ["decoupled_weight_decay"]),
    ],
)
def test_a_checkpoint_from_an_early_torch_has_fewer_keys_and_python_counters(name, absent):
    source = getattr(torch.optim, name)(weights(torch.float64), **stateful(name))
    run(source, 3)
    checkpoint = copy.deepcopy(source.state_dict())
    for key in (*absent, "maximize", "foreach", "fused", "capturable", "differentiable"):
        checkpoint["param_groups"][0].pop(key, None)
    for state in checkpoint["state"].values():
        state.update({key: int(state[key]) for key in state.keys() & {"step"}})
        state.update({key: float(state[key]) for key in state.keys() & {"mu_product"}})
    target = resumed(source, getattr(optim, name), checkpoint)
    torch.testing.assert_close(run(target, 3, start=3), run(source, 3, start=3))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("buffer", [None, torch.eye(3, 128).to_sparse(1)], ids=["none", "sparse"])
def test_torchs_sgd_may_save_no_buffer_or_a_sparse_one(buffer, state_dtype):
    source = torch.optim.SGD([torch.zeros(3, 128)], lr=1.0, momentum=0.5, dampening=0.5)
    checkpoint = {**source.state_dict(), "state": {0: {"momentum_buffer": buffer}}}
    (weight,) = run(resumed(source, optim.SGD, checkpoint, state_dtype=state_dtype), 1)
    expected = weight.grad if buffer is None else (buffer.to_dense() + weight.grad) / 2
    torch.testing.assert_close(weight, -expected)


@pytest.mark.parametrize("made_by", [optim, torch.optim])
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_adagrad_state_made_on_the_meta_device_starts_afresh(made_by, state_dtype):
    weight, settings = torch.empty(2, 128, device="meta"), {"initial_accumulator_value": 0.5}
    optimizer = optim.Adagrad([weight], state_dtype=state_dtype, **settings)
    checkpoint = torch.optim.Adagrad([weight.clone()], **settings).state_dict()
    torch.utils.swap_tensors(weight, randn(2, 128))
    if made_by is torch.optim:
        optimizer.load_state_dict(checkpoint)
    torch.testing.assert_close(run(optimizer, 1), run(torch.optim.Adagrad([randn(2, 128)], **settings), 1))


def test_optimizers_pickled_at_format_version_1_still_step():
    """Two took 5 steps from `randn(5)`. The third steps two zeros in backward, at a rate of 0.5."""
    saved = torch.load(Path(__file__).with_name("pickles_v1.pt"), weights_only=False)
    twins = {
        "inside_a_window": optim.NAdam([randn(5)], accumulate=3, max_grad_norm=1.0),
        "keras": optim.Adam([randn(5)], convention="keras"),
    }
    for name, twin in twins.items():
        torch.testing.assert_close(run(saved[name], 4, start=5), run(twin, 9))
    (weight,) = parameters(saved["in_backward"])
    weight.sum().backward()
    assert weight.tolist() == [-0.5, -0.5]
