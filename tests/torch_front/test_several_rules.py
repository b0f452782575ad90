"""A group may name another rule, and the optimizer is still one to everything around it."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from support import assert_identical, parameters, randn, run, snapshot
from torch import nn
from torch.optim import lr_scheduler

import steprule.numpy
import steprule.torch as optim
from steprule import transfer


def weights():
    return [randn(4, 12, dtype=torch.float64), randn(5, dtype=torch.float64), randn(3, dtype=torch.float64)]


def mixed(**options):
    matrix, first, second = weights()
    groups = [
        {"params": [matrix]},
        {"params": [first], "rule": "AdamW", "lr": 3e-4},
        {"params": [second], "rule": "rmsprop"},
    ]
    return optim.Muon(groups, lr=0.02, momentum=0.9, weight_decay=0.5, eps=1e-3, **options)


def apart(**options):
    matrix, first, second = weights()
    muon = optim.Muon([matrix], lr=0.02, momentum=0.9, weight_decay=0.5, eps=1e-3, **options)
    return [muon, optim.AdamW([first], lr=3e-4, **options), optim.RMSprop([second], **options)]


def step_apart(optimizers, together, clip=None):
    params = [parameters(optimizer)[0] for optimizer in optimizers]
    for param, twin in zip(params, parameters(together), strict=True):
        param.grad = twin.grad.clone()
    if clip:
        nn.utils.clip_grad_norm_(params, clip)
    for optimizer in optimizers:
        optimizer.step()
    return params


@pytest.mark.parametrize("options", [{}, {"convention": "keras", "maximize": True}], ids=str)
def test_each_group_takes_its_own_rules_defaults(backend, options):
    if backend == "cuda":
        pytest.skip("its weights are on the CPU")
    together, optimizers = mixed(**options), apart(**options)
    for step in range(3):
        assert_identical(run(together, 1, step), step_apart(optimizers, together))
    assert "ns_steps" not in together.param_groups[1] and together.param_groups[2]["momentum"] == 0
    assert [line.split()[2] for line in together.explain().splitlines()[::2]] == ["Muon,", "AdamW,", "RMSprop,"]


def test_one_norm_clips_all_of_them_and_one_overflow_skips_them():
    together, optimizers = mixed(max_grad_norm=0.1, fused=True), apart()
    torch.testing.assert_close(run(together, 1), step_apart(optimizers, together, clip=0.1), rtol=0, atol=1e-12)
    before, scaler = snapshot(together), torch.amp.GradScaler("cpu")
    parameters(together)[2].grad = scaler.scale(torch.full((3,), torch.inf, dtype=torch.float64))
    scaler.step(together)
    assert_identical(snapshot(together), before)


@pytest.mark.parametrize("own", ["Muon", "AdamW"])
@pytest.mark.parametrize(
    "schedule", [lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9), lambda o: lr_scheduler.CyclicLR(o, 1e-3, 1e-2, 3)]
)
def test_a_cycled_momentum_reaches_every_rule(own, schedule):
    names = ["Muon", "AdamW", "SGD"]
    groups = [{"params": [weight], "rule": name} for weight, name in zip(weights(), names, strict=True)]
    together, optimizers = (
        getattr(optim, own)(groups),
        [getattr(optim, n)([w]) for n, w in zip(names, weights(), strict=True)],
    )
    schedulers = list(map(schedule, [together, *optimizers]))
    for step in range(6):
        assert_identical(run(together, 1, step), step_apart(optimizers, together))
        for scheduler in schedulers:
            scheduler.step()


def test_a_momentum_written_into_every_group_by_hand_leaves_adamw_alone():
    edited, plain = mixed(), mixed()
    edited.param_groups[1]["momentum"] = 0.1
    assert_identical(run(edited, 3), run(plain, 3))


@pytest.mark.parametrize("options", [{}, {"state_dtype": "int8", "accumulate": 2}], ids=str)
def test_one_checkpoint_and_copies(options):
    source = mixed(**options)
    run(source, 3)
    torch.save(source.state_dict(), file := io.BytesIO())
    loaded = mixed()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for weight, saved in zip(parameters(loaded), parameters(source), strict=True):
        weight.copy_(saved)
    twins = [loaded, copy.deepcopy(source), pickle.loads(pickle.dumps(source))]
    run(source, 3, 3)
    for twin in twins:
        assert_identical(run(twin, 3, 3), parameters(source))


def test_adamw_does_not_decouple_another_rules_decay_at_load():
    optimizer = optim.AdamW([{"params": [randn(3)], "rule": "sgd", "weight_decay": 0.1}])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is False


def test_groups_may_be_added_reordered_and_stepped_in_backward():
    (matrix, first, _), optimizers = weights(), apart()[:2]
    together = optim.Muon([matrix.requires_grad_()], 0.02, 0.5, 0.9, eps=1e-3, step_in_backward=True)
    together.add_param_group({"params": first.requires_grad_(), "rule": "adamw", "lr": 3e-4})
    for _ in range(3):
        (matrix.square().sum() + first.square().sum()).backward()
        together.step()
        together.param_groups.reverse()
        for optimizer in optimizers:
            parameters(optimizer)[0].grad = 2 * parameters(optimizer)[0]
            optimizer.step()
    assert_identical([matrix, first], [parameters(optimizer)[0] for optimizer in optimizers])


def test_what_is_refused():
    with pytest.raises(ValueError, match=r"Invalid rule: 'adamv'.*adamw"):
        optim.Muon([{"params": [randn(3)], "rule": "adamv"}])
    optimizer = optim.AdamW([randn(3)])
    with pytest.raises(ValueError, match="only supports 2D"):
        optimizer.add_param_group({"params": [randn(3)], "rule": "muon"})
    assert len(optimizer.param_groups) == 1
    other = mixed().state_dict()
    other["param_groups"][1]["rule"] = "adam"
    with pytest.raises(ValueError, match="group of 'adam' where this optimizer has one of AdamW"):
        mixed().load_state_dict(other)
    with pytest.raises(ValueError, match="several rules"):
        transfer.from_torch(mixed())


def test_numpy(tmp_path):
    def build(arrays):
        groups = [{"params": arrays[:1]}, {"params": arrays[1:2], "rule": "adamw", "lr": 3e-4}]
        groups.append({"params": arrays[2:], "rule": "rmsprop"})
        return steprule.numpy.Muon(groups, lr=lambda updates: 0.02, momentum=0.9, weight_decay=0.5, eps=1e-3)

    arrays, in_torch = [weight.numpy() for weight in weights()], mixed()
    optimizer = build(arrays)
    for step in range(3):
        optimizer.step([weight.grad.numpy() for weight in run(in_torch, 1, step)])
        optimizer.save(tmp_path / "saved.npz")
        (optimizer := build(arrays)).load(tmp_path / "saved.npz")
    for array, weight in zip(arrays, parameters(in_torch), strict=True):
        np.testing.assert_allclose(array, weight, atol=1e-12)


class Model(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.words, self.pos_embed = nn.Embedding(10, 8), nn.Parameter(torch.zeros(4, 8))
        self.body = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Conv1d(8, 8, 3), nn.Linear(8, 8, bias=False))
        self.head = nn.Linear(8, 10, bias=False)
        if tied:
            self.head.weight = self.words.weight


def names(model, group):
    known = {param: name for name, param in model.named_parameters()}
    return [known[param] for param in group["params"]]


@pytest.mark.parametrize("tied", [False, True])
def test_muon_groups(tied):
    model = Model(tied)
    optimizer = optim.Muon(optim.muon_groups(model, lr=3e-4, betas=(0.9, 0.95)), lr=0.02)
    hidden, rest = optimizer.param_groups
    assert names(model, hidden) == ["body.0.weight", "body.3.weight"] and hidden["lr"] == 0.02
    assert (rest["rule"], rest["lr"], rest["betas"]) == ("adamw", 3e-4, (0.9, 0.95))
    assert len(parameters(optimizer)) == len(list(model.parameters()))


def test_muon_groups_finds_the_output_layer_that_is_named():
    model = Model(tied=False)
    named = optim.muon_groups(model, output=model.body[3])
    model.get_output_embeddings = lambda: model.body[3]
    for groups in (named, optim.muon_groups(model)):
        assert names(model, groups[0]) == ["body.0.weight", "head.weight"]
    with pytest.raises(ValueError, match="no hidden matrix"):
        optim.muon_groups(nn.Sequential(nn.Linear(3, 3)))


def test_parameters_without_their_model_are_split_by_shape():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    given = [{"params": model[0].named_parameters(), "lr": 0.5}, {"params": model[1].named_parameters()}]
    groups = optim.Muon(optim.muon_groups(given, lr=0.25), lr=0.125).param_groups
    assert [(group.get("rule"), group["lr"], group["param_names"]) for group in groups] == [
        (None, 0.5, ["weight"]),
        ("adamw", 0.5, ["bias"]),
        (None, 0.125, ["weight"]),
        ("adamw", 0.25, ["bias"]),
    ]
    arrays = {"a": np.ones(2), "b": np.ones((2, 2)), "c": np.ones(3)}
    assert [list(group["params"]) for group in steprule.numpy.muon_groups(arrays)] == [["a"], ["b"], ["c"]]


@pytest.mark.parametrize("convention", ["torch", "keras"])
@pytest.mark.parametrize("rule", ["adamw", "rmsprop"])
@pytest.mark.parametrize("front_end", [optim, steprule.numpy], ids=["torch", "numpy"])
def test_the_defaults_that_muon_groups_spells_out_give_way_to_the_convention(front_end, rule, convention):
    params = [weight if front_end is optim else weight.numpy() for weight in weights()[:2]]
    split = front_end.Muon(front_end.muon_groups(params, rule=rule, eps=1e-8), lr=0.5, convention=convention)
    groups = [{"params": params[:1]}, {"params": params[1:], "rule": rule, "eps": 1e-8}]
    by_hand = front_end.Muon(groups, lr=0.5, convention=convention)
    assert split.state_dict()["param_groups"] == by_hand.state_dict()["param_groups"]


def test_muon_groups_leave_adamws_own_constructor_its_say():
    _, rest = optim.AdamW(optim.muon_groups(weights()), lr=0.5, betas=(0.1, 0.2), eps=0.3).param_groups
    assert (rest["lr"], rest["betas"], rest["eps"]) == (0.5, (0.1, 0.2), 0.3)


def test_muon_groups_keep_their_defaults_when_a_wrapper_fills_in_the_constructors():
    keywords = {"lr": 0.02, "weight_decay": 0.3, "eps": 0.1, "decoupled_weight_decay": False}
    filled = optim.Muon([keywords | group for group in optim.muon_groups(weights())], **keywords)
    assert_identical(run(filled, 2), run(optim.Muon(optim.muon_groups(weights()), **keywords), 2))


@pytest.mark.parametrize("given", [{"rule": "sgd"}, {"rule": "sgd", "momentum": 0.5}, {"rule": "adafactor"}], ids=str)
def test_muons_switches_do_not_reach_another_rules_group_that_way_either(given):
    keywords = {"lr": 0.02, "nesterov": True, "eps": 1e-3, "momentum": 0.8}
    results = []
    for filled in ({}, keywords):
        torch.manual_seed(0)
        groups = [{**filled, **group} for group in optim.muon_groups(Model(tied=False), **given)]
        results.append(run(optim.Muon(groups, **keywords), 2))
    assert_identical(*results)


def test_names_from_a_checkpoint_do_not_stop_a_group_from_being_added():
    named, plain = (optim.AdamW(params) for params in ([("first", randn(3))], [randn(3)]))
    with pytest.raises(ValueError, match="with/without names"):
        named.add_param_group({"params": [randn(2)]})
    plain.load_state_dict(named.state_dict())
    plain = copy.deepcopy(plain)
    with pytest.raises(ValueError, match="more than one"):
        plain.add_param_group({"params": parameters(plain)})
    plain.add_param_group({"params": iter([("second", randn(2))])})
    assert [group["param_names"] for group in plain.param_groups] == [["first"], ["second"]]
    plain.add_param_group({"params": iter([randn(2)])})
    assert len(run(plain, 1)) == 3 and not any("param_names" in group for group in plain.param_groups)


@pytest.mark.parametrize("own", ["Adam", "SparseAdam"])
def test_laziness_comes_with_sparse_adams_rule(own):
    tables = [randn(4, 2) for _ in range(4)]
    groups = [{"params": tables[:1], "rule": "sparseadam"}, {"params": tables[1:2], "rule": "adam"}]
    optimizers = [getattr(optim, own)(groups), torch.optim.SparseAdam(tables[2:3]), torch.optim.Adam(tables[3:])]
    for row in range(3):
        grad = torch.eye(4)[row, :, None] * randn(4, 2)
        for table in tables:
            table.grad = grad if table is tables[3] else grad.to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(tables[:2], tables[2:])
