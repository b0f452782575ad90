"""A small network, the ways to spread it over processes, and a run in one process to compare with."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

# Low enough to clip on every step.
MAX_NORM = 0.05
COMPACT = {"state_dtype": "int8", "max_grad_norm": MAX_NORM}
BATCH = 12


def network(dtype=torch.float64):
    """Its weights are: small; whole 8-bit blocks to a row; large with blocks across rows; too few rows to share."""
    torch.manual_seed(0)
    layers = nn.Linear(10, 128), nn.Tanh(), nn.Linear(128, 100), nn.Tanh(), nn.Linear(100, 47), nn.Linear(47, 1)
    return nn.Sequential(*layers).to(dtype)


def sharded(model, mesh=None):
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def loss(model, steps, part=(0, 1)):
    """On the batches of these steps together. `part` is this process's share of them, and the number of shares."""
    batches = [torch.randn(BATCH, 10, generator=torch.Generator().manual_seed(step)) for step in steps]
    inputs = torch.cat(batches).chunk(part[1])[part[0]].to(next(model.parameters()).dtype)
    return (model(inputs) - inputs[:, :1].sin()).square().mean()


def share(group=None):
    return dist.get_rank(group), dist.get_world_size(group)


def train(model, optimizer, steps, part=(0, 1)):
    for step in steps:
        loss(model, [step], part).backward()
        optimizer.step()
        optimizer.zero_grad()


def torch_alone(name, steps, max_grad_norm=None, accumulate=1, **settings):
    """The network and its last gradient norm after torch's own optimizer has trained it in one process."""
    model, norm = network(), None
    optimizer = getattr(torch.optim, name)(model.parameters(), **settings)
    for window in torch.tensor(steps).split(accumulate):
        loss(model, window.tolist()).backward()
        if max_grad_norm:
            norm = nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    return model, norm


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def weights(model):
    return [whole(param).clone() for param in model.parameters()]


def states(optimizer):
    saved = optimizer.state_dict()["state"]
    return [{key: whole(value) for key, value in saved[index].items()} for index in sorted(saved)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_matches(model, optimizer, expected):
    """`expected` comes from `torch_alone`. torch's NAdam keeps a scalar in float32, which sets the tolerance."""
    torch.testing.assert_close(
        (weights(model), optimizer.grad_norm), (weights(expected[0]), expected[1]), rtol=1e-6, atol=1e-8
    )
    assert "array path" not in optimizer.explain()


def assert_replicas_agree(tensors, group=None):
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, tensors, group)
    for other in gathered:
        assert_same(other, tensors)


def _contents(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save(model, optimizer, folder, **options):
    checkpoint.save(_contents(model, optimizer), checkpoint_id=folder, **options)


def load(model, optimizer, folder, **options):
    contents = _contents(model, optimizer)
    checkpoint.load(contents, checkpoint_id=folder, **options)
    set_state_dict(model, optimizer, model_state_dict=contents["model"], optim_state_dict=contents["optimizer"])
