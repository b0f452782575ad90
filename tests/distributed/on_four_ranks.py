"""Meshes of two dimensions, and checkpoints that move between one, two and three processes.

test_launches.py runs this file under torchrun.
"""

import pytest
import torch
import torch.distributed as dist
from spreading import (
    COMPACT,
    MAX_NORM,
    assert_matches,
    assert_replicas_agree,
    assert_same,
    load,
    network,
    save,
    sharded,
    share,
    states,
    torch_alone,
    train,
    weights,
)
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import steprule.torch as optim
from steprule.torch.resharding import AsSavedPlanner

pytestmark = pytest.mark.usefixtures("process_group")


@pytest.fixture(scope="module")
def grid():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))


@pytest.fixture(scope="module")
def first_ranks():
    """The groups of the first one, two and three ranks."""
    return {count: dist.new_group(range(count)) for count in (1, 2, 3)}


def tensor_parallel(model, grid):
    return parallelize_module(model, grid["model"], {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_hybrid_sharding_counts_replicas_once(grid):
    model = sharded(network(), grid)
    optimizer = optim.NAdam(model.parameters(), max_grad_norm=MAX_NORM)
    train(model, optimizer, range(4), share())
    assert_matches(model, optimizer, torch_alone("NAdam", range(4), MAX_NORM))


def test_replicas_of_a_shard_round_alike(grid):
    model = sharded(network(torch.bfloat16), grid)
    train(model, optim.NAdam(model.parameters(), **COMPACT), range(4), share())
    assert_replicas_agree(weights(model))


def test_fsdp2_over_tensor_parallelism_has_one_norm(grid):
    model = sharded(tensor_parallel(network(), grid), grid["data"])
    optimizer = optim.NAdam(model.parameters(), max_grad_norm=MAX_NORM)
    train(model, optimizer, range(4), share(grid.get_group("data")))
    assert {param.device_mesh.ndim for param in model.parameters()} == {1, 2}
    assert_matches(model, optimizer, torch_alone("NAdam", range(4), MAX_NORM))


def test_compact_state_resumes_bit_for_bit_on_a_grid(grid, shared_folder):
    def make():
        model = sharded(tensor_parallel(network(torch.bfloat16), grid), grid["data"])
        return model, optim.NAdam(model.parameters(), **COMPACT)

    unbroken, resumed, part = make(), make(), share(grid.get_group("data"))
    train(*unbroken, range(2), part)
    save(*unbroken, shared_folder)
    load(*resumed, shared_folder)
    for run in (unbroken, resumed):
        train(*run, range(2, 4), part)
    assert_same(weights(resumed[0]), weights(unbroken[0]))


def test_zero_sums_over_its_own_group_only(grid):
    group = grid.get_group("data")
    model = DistributedDataParallel(network(), process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.NAdam, group, max_grad_norm=MAX_NORM)
    train(model, optimizer, range(4), share(group))
    assert_matches(model, optimizer.optim, torch_alone("NAdam", range(4), MAX_NORM))


class Run:
    """A model and optimizer, sharded over the first `ranks` ranks. With `ranks=0`, rank 0 holds plain tensors."""

    def __init__(self, ranks, first_ranks, dtype=torch.float64, package=optim, **settings):
        self.takes_part = dist.get_rank() < max(ranks, 1)
        if self.takes_part:
            group, model = first_ranks[max(ranks, 1)], network(dtype)
            self.model = sharded(model, DeviceMesh.from_group(group, "cpu")) if ranks else model
            self.optimizer = package.NAdam(self.model.parameters(), **settings)
            self.part, self.options = share(group), {"process_group": group} if ranks else {"no_dist": True}

    def train(self, steps):
        train(self.model, self.optimizer, steps, self.part)

    def load(self, folder, **options):
        load(self.model, self.optimizer, folder, **self.options, **options)

    def contents(self):
        return weights(self.model), states(self.optimizer)

    def train_and_save(self, folder):
        """Every rank calls this, and gets what was saved."""
        saved = [None]
        if self.takes_part:
            self.train(range(3))
            save(self.model, self.optimizer, folder, **self.options)
            saved = [self.contents()]
        dist.broadcast_object_list(saved)
        return saved[0]


@pytest.mark.parametrize("ranks", [0, 1, 3])
def test_a_run_saved_mid_window_on_two_ranks_ends_alike_on_others(ranks, first_ranks, shared_folder):
    settings = {"max_grad_norm": MAX_NORM, "accumulate": 2}
    Run(2, first_ranks, **settings).train_and_save(shared_folder)
    if (run := Run(ranks, first_ranks, **settings)).takes_part:
        run.load(shared_folder)
        run.train(range(3, 6))
        assert_matches(run.model, run.optimizer, torch_alone("NAdam", range(6), **settings))


@pytest.mark.parametrize(("state_dtype", "ranks"), [("int8", 1), ("int8", 3), (None, 0), (None, 3)])
def test_every_bit_of_low_precision_state_moves_from_two_ranks(state_dtype, ranks, first_ranks, shared_folder):
    saved = Run(2, first_ranks, torch.bfloat16, state_dtype=state_dtype).train_and_save(shared_folder)
    if (run := Run(ranks, first_ranks, torch.bfloat16, state_dtype=state_dtype)).takes_part:
        run.load(shared_folder)
        assert_same(run.contents(), saved)
        run.train([3])
        assert all(state["step"] == 4 for state in run.contents()[1])


def test_8_bit_state_moves_from_two_ranks_to_a_plain_process(first_ranks, shared_folder):
    _, saved = Run(2, first_ranks, torch.bfloat16, **COMPACT).train_and_save(shared_folder)
    if (run := Run(0, first_ranks, torch.bfloat16, **COMPACT)).takes_part:
        run.load(shared_folder, planner=AsSavedPlanner())
        _, found = run.contents()
        # Only the weight whose blocks cross its rows changes format: in shards it could not have 8-bit state.
        assert_same(found[:4] + found[5:], saved[:4] + saved[5:])
        assert "exp_avg_codes" in found[4].keys() - saved[4].keys()
        decoded = run.optimizer.plain_state_dict()["state"][4]["exp_avg_sq"]
        torch.testing.assert_close(decoded, saved[4]["exp_avg_sq"].float(), rtol=0.15, atol=0)


@pytest.mark.parametrize(
    ("before", "after"),
    [({"package": torch.optim}, {"state_dtype": "int8"}), ({"state_dtype": "int8"}, {"state_dtype": "float32"})],
)
def test_the_planner_loads_another_format_on_three_ranks(before, after, first_ranks, shared_folder):
    Run(2, first_ranks, torch.float32, **before).train_and_save(shared_folder)
    if (run := Run(3, first_ranks, torch.float32, **after)).takes_part:
        run.load(shared_folder, planner=AsSavedPlanner())
        run.train([3])
        assert f"{after['state_dtype']} state" in run.optimizer.explain()
        expected = weights(torch_alone("NAdam", range(4))[0].float())
        torch.testing.assert_close(weights(run.model), expected, rtol=0, atol=2e-4)


def test_blocks_that_cross_rows_reach_shards_only_by_way_of_bfloat16(first_ranks, shared_folder):
    blocks, converted = shared_folder / "blocks", shared_folder / "converted"
    saved_weights, _ = Run(0, first_ranks, torch.bfloat16, **COMPACT).train_and_save(blocks)
    if (plain := Run(0, first_ranks, torch.bfloat16, state_dtype="bfloat16")).takes_part:
        plain.load(blocks, planner=AsSavedPlanner())
        save(plain.model, plain.optimizer, converted, **plain.options)
    dist.barrier()
    if (run := Run(2, first_ranks, torch.bfloat16, **COMPACT)).takes_part:
        with pytest.raises(CheckpointException, match=r"'4\.weight'.*split between shards"):
            run.load(blocks, planner=AsSavedPlanner())
        run.load(converted, planner=AsSavedPlanner())
        found_weights, found = run.contents()
        assert_same(found_weights, saved_weights)
        assert found[2]["step"] == 3
        assert found[2]["exp_avg_codes"].any()


@pytest.mark.parametrize("name", ["Lamb", "Muon"])
def test_whole_tensor_rules_under_fsdp2_over_tensor_parallelism(grid, name):
    alone, model = network(), sharded(tensor_parallel(network(), grid), grid["data"])
    for each, part in ((alone, (0, 1)), (model, share(grid.get_group("data")))):
        params = optim.muon_groups(each) if name == "Muon" else each.parameters()
        train(each, getattr(optim, name)(params, lr=0.01), range(3), part)
    torch.testing.assert_close(weights(model), weights(alone), rtol=0, atol=1e-10)
