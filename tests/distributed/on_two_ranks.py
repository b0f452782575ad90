"""DDP, FSDP2 and ZeRO on two processes. test_launches.py runs this file under torchrun."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from recurrences import Recurrence
from reducing import CASES, expected_run, numbers
from spreading import (
    COMPACT,
    MAX_NORM,
    assert_matches,
    assert_replicas_agree,
    assert_same,
    load,
    loss,
    network,
    save,
    sharded,
    share,
    states,
    torch_alone,
    train,
    weights,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import steprule.torch as optim
from steprule.rules.newton_schulz import NewtonSchulz

pytestmark = pytest.mark.usefixtures("process_group")
every_engine = pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero"])


@pytest.fixture
def mesh():
    return init_device_mesh("cpu", (2,))


def spread(engine, name="NAdam", dtype=torch.float64, **settings):
    model = sharded(network(dtype)) if engine == "fsdp2" else DistributedDataParallel(network(dtype))
    cls = getattr(optim, name) if isinstance(name, str) else optim.from_rule(name)
    if engine == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), cls, **settings)
    return model, cls(model.parameters(), **settings)


def ours(optimizer):
    return optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer


@every_engine
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("NAdam", {}),
        ("NAdam", {"max_grad_norm": MAX_NORM}),
        ("NAdam", {"max_grad_norm": MAX_NORM, "accumulate": 2}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "max_grad_norm": MAX_NORM}),
    ],
)
def test_two_ranks_match_torch_in_one_process_across_a_resume(engine, name, settings, shared_folder):
    model, optimizer = resumed(engine, shared_folder, name=name, **settings)
    assert_matches(model, ours(optimizer), torch_alone(name, range(6), **settings))


def resumed(engine, folder, **settings):
    """Three steps, which is mid-window when accumulating by two, then three more in a new model and optimizer."""
    before, after = spread(engine, **settings), spread(engine, **settings)
    train(*before, range(3), share())
    if engine == "zero":
        before[1].consolidate_state_dict()
        if dist.get_rank() == 0:
            torch.save([part.state_dict() for part in before], folder / "zero.pt")
        dist.barrier()
        for part, saved in zip(after, torch.load(folder / "zero.pt"), strict=True):
            part.load_state_dict(saved)
    else:
        save(*before, folder)
        load(*after, folder)
    train(*after, range(3, 6), share())
    return after


@every_engine
@pytest.mark.parametrize(("state_dtype", "held"), [(None, "int16 remainder"), ("int8", "int8 state")])
def test_low_precision_resumes_bit_for_bit(engine, state_dtype, held, shared_folder):
    settings = {"dtype": torch.bfloat16, "state_dtype": state_dtype, "max_grad_norm": MAX_NORM}
    unbroken = spread(engine, **settings)
    train(*unbroken, range(6), share())
    model, optimizer = resumed(engine, shared_folder, **settings)
    assert_same(weights(model), weights(unbroken[0]))
    assert_same(states(ours(optimizer)), states(ours(unbroken[1])))
    assert held in ours(optimizer).explain()


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_low_precision_shards_resume_from_one_gathered_checkpoint(state_dtype):
    unbroken, restored = (spread("fsdp2", dtype=torch.bfloat16, state_dtype=state_dtype) for _ in range(2))
    train(*unbroken, range(2), share())
    gathered = get_state_dict(*unbroken, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    from_rank_0 = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(restored[0], gathered[0], options=from_rank_0)
    set_optimizer_state_dict(*restored, gathered[1], options=from_rank_0)
    for run in (unbroken, restored):
        train(*run, range(2, 4), share())
    assert_same((weights(restored[0]), states(restored[1])), (weights(unbroken[0]), states(unbroken[1])))


def test_replicas_round_alike_whatever_their_random_seeds():
    model, optimizer = spread("ddp", dtype=torch.bfloat16, **COMPACT)
    torch.manual_seed(dist.get_rank())
    train(model, optimizer, range(10), share())
    assert_replicas_agree([weights(model), states(optimizer)])


@every_engine
@pytest.mark.parametrize(("fused", "unscale_first"), [(None, False), (True, False), (True, True)])
def test_an_overflow_under_grad_scaler_skips_the_step_on_every_rank(engine, fused, unscale_first):
    model, optimizer = spread(engine, dtype=torch.float32, max_grad_norm=MAX_NORM, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(4):
        scaler.scale(loss(model, [step], share())).backward()
        if step == 1:
            # Under FSDP2 this element belongs to rank 0 alone.
            model.state_dict(keep_vars=True).popitem()[1].grad.add_(torch.inf)
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    expected, norm = torch_alone("NAdam", [0, 2, 3], MAX_NORM)
    assert scaler.get_scale() == 512
    torch.testing.assert_close(weights(model), weights(expected.float()), rtol=0, atol=1e-4)
    torch.testing.assert_close(ours(optimizer).grad_norm, norm, rtol=1e-3, atol=0)


@pytest.mark.parametrize("engine", ["fsdp2", "zero"])
def test_a_norm_that_is_not_finite_on_one_rank_skips_the_step_on_both(engine):
    model, optimizer = spread(engine, max_grad_norm=MAX_NORM)
    loss(model, [9], share()).backward()
    list(model.parameters())[-1].grad.add_(torch.nan)
    with pytest.warns(RuntimeWarning, match="not finite"):
        optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer, range(2), share())
    assert ours(optimizer).skipped_steps == 1
    assert_matches(model, ours(optimizer), torch_alone("NAdam", range(2), MAX_NORM))


def test_an_empty_shard_has_state_and_counts_its_steps():
    model, optimizer = spread("fsdp2", dtype=torch.bfloat16, **COMPACT)
    train(model, optimizer, range(2), share())
    state = optimizer.state[model[-1].weight]
    assert state["exp_avg"].to_local().shape == (1 - dist.get_rank(), 47)
    assert state["step"] == 2


def test_a_zero_rank_with_no_parameters_joins_the_norm():
    param = nn.Parameter(torch.zeros(4, dtype=torch.float64))
    optimizer = ZeroRedundancyOptimizer([param], optim.SGD, lr=1.0, max_grad_norm=1.0)
    param.grad = torch.full_like(param, 3.0)
    optimizer.step()
    assert len(optimizer.optim.param_groups[0]["params"]) == 1 - dist.get_rank()
    assert optimizer.optim.grad_norm == 6
    torch.testing.assert_close(param.detach(), torch.full_like(param, -0.5), rtol=1e-6, atol=0)


def test_weights_and_gradients_may_be_views_of_buckets():
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    groups = [{"params": list(layers.parameters())} for layers in (model.module[:3], model.module[3:])]
    optimizer = ZeroRedundancyOptimizer(groups, optim.NAdam, parameters_as_bucket_view=True, max_grad_norm=MAX_NORM)
    train(model, optimizer, range(4), share())
    assert_matches(model, optimizer.optim, torch_alone("NAdam", range(4), MAX_NORM))


def test_fsdp2_may_compute_in_bfloat16_over_float32_shards():
    found = []
    for package in (optim, torch.optim):
        model = fully_shard(network(torch.float32), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        train(model, package.NAdam(model.parameters()), range(1), share())
        found.append(weights(model))
    torch.testing.assert_close(*found)


def test_a_window_may_skip_fsdp2s_reductions_and_be_flushed():
    model, optimizer = spread("fsdp2", accumulate=3, max_grad_norm=MAX_NORM)
    for step in range(5):
        model.set_requires_gradient_sync(step in (2, 4))
        train(model, optimizer, [step], share())
    optimizer.flush()
    assert_matches(model, optimizer, torch_alone("NAdam", range(5), MAX_NORM, accumulate=3))


def test_state_made_at_construction_is_sharded():
    model, optimizer = spread("fsdp2", "Adagrad", initial_accumulator_value=0.1)
    assert all(optimizer.state[param]["sum"].placements == param.placements for param in model.parameters())
    train(model, optimizer, range(3), share())
    assert_matches(model, optimizer, torch_alone("Adagrad", range(3), initial_accumulator_value=0.1))


def test_the_norm_counts_each_element_once_however_it_is_placed(mesh):
    ones = torch.ones(3, 3, dtype=torch.float64)
    placed = [distribute_tensor(ones.clone(), mesh, [place]) for place in (Shard(0), Shard(1), Replicate())]
    params = [nn.Parameter(tensor) for tensor in (*placed, ones.clone())]
    for param in params:
        param.grad = torch.ones_like(param)
    # Tensor parallelism leaves the gradient of a replicated weight as addends.
    params[2].grad = DTensor.from_local(ones * (0.25, 0.75)[dist.get_rank()], mesh, [Partial()])
    optimizer = optim.SGD(params, lr=1.0, max_grad_norm=3.0)
    optimizer.step()
    assert optimizer.grad_norm == 6
    torch.testing.assert_close(weights(nn.ParameterList(params)), [ones / 2] * 4, rtol=1e-6, atol=0)


def stage(**settings):
    """Rank 0 holds 9 weights and rank 1 holds 16, with gradients of 1. Together they have a norm of 5."""
    param = nn.Parameter(torch.zeros((9, 16)[dist.get_rank()]))
    param.grad = torch.ones_like(param)
    return param, optim.SGD([param], **{"lr": 1.0, "max_grad_norm": 1.0, "norm_group": dist.group.WORLD, **settings})


def test_norm_group_clips_ranks_that_hold_different_tensors_together():
    param, optimizer = stage(accumulate=3)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    optimizer.flush()
    assert optimizer.grad_norm == 5 and "norm_group" not in optimizer.param_groups[0]
    torch.testing.assert_close(param.detach(), torch.full_like(param, -0.2))


def test_a_rank_with_no_gradients_joins_norm_group():
    param, optimizer = stage()
    if dist.get_rank() == 0:
        param.grad = None
    optimizer.step()
    assert optimizer.grad_norm == 4


def test_an_overflow_on_one_rank_of_norm_group_skips_a_folded_step_on_both():
    param, optimizer = stage(fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for factor in ((1.0, torch.inf)[dist.get_rank()], 1.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.skipped_steps == 1
    torch.testing.assert_close(param.detach(), torch.full_like(param, -0.2))


def test_norm_group_is_refused_where_it_makes_no_sense():
    world = {"norm_group": dist.group.WORLD}
    with pytest.raises(ValueError, match="needs max_grad_norm"):
        stage(max_grad_norm=None)
    with pytest.raises(ValueError, match="that this rank belongs to"):
        stage(norm_group=dist.GroupMember.NON_GROUP_MEMBER)
    with pytest.raises(ValueError, match="pass it to the constructor"):
        optim.SGD([{"params": [torch.ones(1)], **world}], max_grad_norm=1.0)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        spread("zero", max_grad_norm=1.0, **world)
    with pytest.raises(ValueError, match="count twice"):
        train(*spread("fsdp2", max_grad_norm=1.0, **world), [0], share())
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(stage()[1])


@pytest.mark.parametrize("engine", ["ddp", "zero"])
def test_accumulate_refuses_gradients_from_no_sync(engine):
    model, optimizer = spread(engine, accumulate=2)
    with model.no_sync():
        loss(model, [0], share()).backward()
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()
    assert not ours(optimizer).state


def test_accumulate_refuses_no_sync_in_a_wrapper_made_after_the_optimizer():
    model = network()
    optimizer = optim.NAdam(model.parameters(), accumulate=4)
    model = DistributedDataParallel(model)
    train(model, optimizer, [0], share())
    with model.no_sync(), pytest.raises(RuntimeError, match="no_sync"):
        train(model, optimizer, [1], share())


def test_accumulate_takes_a_gradient_whose_last_pass_synced():
    model, optimizer = spread("ddp", accumulate=2)
    for step in (0, 2):
        with model.no_sync():
            (loss(model, [step], share()) / 2).backward()
        (loss(model, [step + 1], share()) / 2).backward()
        with torch.no_grad():
            loss(model, [9])
        optimizer.step()
        optimizer.zero_grad()
    assert_matches(model, optimizer, torch_alone("NAdam", range(4), accumulate=4))


def test_a_replaced_shard_is_noticed(mesh):
    param = nn.Parameter(distribute_tensor(torch.zeros(4, dtype=torch.float64), mesh, [Shard(0)]))
    optimizer = optim.SGD([param], lr=1.0)
    param.grad = torch.ones_like(param)
    optimizer.step()
    # FSDP2 does this when it pads or moves a shard.
    old = param._local_tensor
    param._local_tensor = old.detach().clone()
    optimizer.step()
    assert old.tolist() == [-1, -1]
    assert param.to_local().tolist() == [-2, -2]


def test_plain_state_of_shards_continues_in_torch():
    model, optimizer = spread("fsdp2", dtype=torch.float32, state_dtype="int8")
    train(model, optimizer, range(2), share())
    twin = sharded(network(torch.float32))
    twin.load_state_dict(model.state_dict())
    theirs = torch.optim.NAdam(twin.parameters())
    theirs.load_state_dict(optimizer.plain_state_dict())
    train(model, optimizer, [2], share())
    train(twin, theirs, [2], share())
    torch.testing.assert_close(weights(model), weights(twin))


@every_engine
def test_step_in_backward_is_refused(engine):
    with pytest.raises(ValueError, match="gradients arrive before they are averaged"):
        spread(engine, step_in_backward=True)


def test_a_flush_inside_zero_is_refused():
    _, optimizer = spread("zero", accumulate=2)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
        optimizer.optim.flush()


def test_a_weight_made_of_addends_is_refused(mesh):
    param = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Partial()]))
    param.grad = torch.ones_like(param)
    with pytest.raises(ValueError, match="Partial placement"):
        optim.NAdam([param]).step()


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_trains_but_is_refused_a_norm(use_orig_params):
    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    optimizer = optim.NAdam(model.parameters())
    train(model, optimizer, range(3), share())
    optimizer.param_groups[0]["max_grad_norm"] = MAX_NORM
    for clipping in (optimizer, optim.NAdam(model.parameters(), max_grad_norm=MAX_NORM)):
        with pytest.raises(ValueError, match="use fully_shard"):
            train(model, clipping, [3], share())
    torch.testing.assert_close(loss(model, [9]), loss(torch_alone("NAdam", range(3))[0], [9]))


@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.float32, "int8"), (torch.bfloat16, None)])
def test_fsdp1_is_refused_state_that_it_cannot_save(dtype, state_dtype):
    model = FullyShardedDataParallel(network(dtype), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="cannot save"):
        train(model, optim.NAdam(model.parameters(), state_dtype=state_dtype), [0], share())


@every_engine
@pytest.mark.parametrize("name", CASES)
def test_a_rule_with_reductions_gives_what_one_process_gives(engine, name, shared_folder):
    rule, settings, recurrence = CASES[name]
    model, optimizer = resumed(engine, shared_folder, name=rule, max_grad_norm=MAX_NORM, **settings)
    alone = network()
    references = [recurrence(param.detach().numpy()) for param in alone.parameters()]
    for step in range(6):
        alone.zero_grad()
        loss(alone, [step]).backward()
        nn.utils.clip_grad_norm_(alone.parameters(), MAX_NORM)
        for param, reference in zip(alone.parameters(), references, strict=True):
            reference.step(param.grad.numpy())
            param.data = torch.tensor(reference.p)
    torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=1e-11)
    assert "array path" not in ours(optimizer).explain()


@pytest.mark.parametrize("path", ["cpu", "array"])
@pytest.mark.parametrize("name", CASES)
def test_reductions_over_uneven_and_empty_shards_on_any_axis(mesh, use_backend, name, path):
    # The ranks need not take the same path.
    use_backend(path if dist.get_rank() else "cpu")
    placed = [((5, 9), 0), ((5, 9), 1), ((1, 4), 0), ((4, 1), 1), ((3, 4, 5), 0), ((7,), 0), ((1,), 0), ((3, 2), None)]
    placements = [[Replicate() if axis is None else Shard(axis)] for _, axis in placed]
    starts, grads, expected = expected_run(name, [shape for shape, _ in placed])

    def spread_out(arrays):
        return [distribute_tensor(torch.tensor(x), mesh, each) for x, each in zip(arrays, placements, strict=True)]

    params = spread_out(starts)
    optimizer = optim.from_rule(CASES[name][0])(params, **CASES[name][1])
    for step in grads:
        for param, grad in zip(params, spread_out(step), strict=True):
            param.grad = grad
        optimizer.step()
    torch.testing.assert_close([p.full_tensor() for p in params], list(map(torch.tensor, expected)), rtol=0, atol=1e-13)
    if path == "cpu":
        assert_replicas_agree(states(optimizer))


def test_each_stage_takes_one_all_reduce(monkeypatch):
    model, optimizer = spread("fsdp2", "Lamb", max_grad_norm=1.0)
    loss(model, [0], share()).backward()
    sizes, original = [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda x, **options: sizes.append(x.numel()) or original(x, **options))
    optimizer.step()
    # Each norm is added up at two scales.
    assert sizes == [2, 4 * len(list(model.parameters()))]


@every_engine
def test_muon_with_adamw_gives_what_one_process_gives(engine, shared_folder):
    def make(spread_model):
        model = spread_model(network())
        groups = optim.muon_groups(model, lr=0.01, weight_decay=0.01, eps=1e-8)
        if spread_model is DistributedDataParallel and engine == "zero":
            return model, ZeroRedundancyOptimizer(groups, optim.Muon, max_grad_norm=MAX_NORM)
        return model, optim.Muon(groups, max_grad_norm=MAX_NORM)

    spread_model = sharded if engine == "fsdp2" else DistributedDataParallel
    alone, before, after = make(lambda model: model), make(spread_model), make(spread_model)
    train(*alone, range(4))
    train(*before, range(2), share())
    if engine != "zero":
        save(*before, shared_folder)
        load(*after, shared_folder)
        before = after
    train(*before, range(2, 4), share())
    torch.testing.assert_close(weights(before[0]), weights(alone[0]), rtol=0, atol=1e-10)


def test_ranks_share_muons_matrices_out(mesh, monkeypatch):
    placed = [((5, 9), 0)] * 3 + [((5, 9), 1), ((1, 4), 0)]
    starts = [numbers(shape, at) for at, (shape, _) in enumerate(placed)]
    params = [
        distribute_tensor(torch.tensor(x), mesh, [Shard(axis)]) for x, (_, axis) in zip(starts, placed, strict=True)
    ]
    references, seen, original = [Recurrence("Muon", x, lr=0.01) for x in starts], [], NewtonSchulz.__call__
    monkeypatch.setattr(NewtonSchulz, "__call__", lambda *args: seen.append(len(args[2][0])) or original(*args))
    for at, (param, reference) in enumerate(zip(params, references, strict=True)):
        grad = numbers(tuple(param.shape), 10 + at)
        param.grad = distribute_tensor(torch.tensor(grad), mesh, param.placements)
        reference.step(grad)
    optim.Muon(params, lr=0.01).step()
    torch.testing.assert_close([p.full_tensor() for p in params], [torch.tensor(each.p) for each in references])
    assert sum(seen) == (4, 1)[dist.get_rank()]


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_fsdp2_takes_and_gives_float32_weights_and_expands_its_state(state_dtype):
    start = network(torch.float32).state_dict()
    alone = network(torch.bfloat16)
    lone_optimizer = optim.NAdam(alone.parameters(), state_dtype=state_dtype)
    lone_optimizer.load_float32_state_dict(alone, start)
    model, optimizer = spread("fsdp2", dtype=torch.bfloat16, state_dtype=state_dtype)
    optimizer.load_float32_state_dict(model, start)
    shards = optimizer.float32_state_dict(model)
    assert_same({name: value.full_tensor() for name, value in shards.items()}, lone_optimizer.float32_state_dict(alone))

    train(model, optimizer, range(2), share())
    with torch.no_grad():
        # This leaves the root's parameters unsharded.
        loss(model, [2])
    trained = optimizer.float32_state_dict(model)
    other, other_optimizer = spread("fsdp2", dtype=torch.bfloat16, state_dtype=state_dtype)
    other_optimizer.load_float32_state_dict(other, trained)
    assert_same(weights(other), weights(model))
    remainders = [[state["weight_remainder"] for state in states(each)] for each in (optimizer, other_optimizer)]
    assert_same(*remainders)
    assert remainders[0][0].any()

    plain = optim.plain_checkpoint(optimizer.state_dict(), optim.NAdam)["state"]
    optimizer.expand_state()
    for index, state in enumerate(states(optimizer)):
        assert_same(state["exp_avg"], plain[index]["exp_avg"].full_tensor())
    train(model, optimizer, [2], share())
    assert ("exp_avg_codes" in optimizer.state[model[2].weight]) == (state_dtype == "int8")


def test_float32_weights_pass_through_ddp_and_are_refused_under_zero():
    start = DistributedDataParallel(network(torch.float32)).state_dict()
    model, optimizer = spread("ddp", dtype=torch.bfloat16)
    optimizer.load_float32_state_dict(model, start)
    assert_same(optimizer.float32_state_dict(model), start)
    model, zero = spread("zero", dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="only its share"):
        zero.optim.float32_state_dict(model)
    with pytest.raises(RuntimeError, match="only its share"):
        zero.optim.load_float32_state_dict(model, start)
