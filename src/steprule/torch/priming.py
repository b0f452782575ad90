"""The step by which torch.distributed.checkpoint makes an optimizer create its state: no rate, and zero gradients.

As in torch, it counts as a step. But other weights may be loaded after it, so it must remember nothing of these.
"""

from collections.abc import Hashable
from contextlib import suppress

import torch

from steprule.engine.engine import Engine
from steprule.engine.inputs import StepInputs
from steprule.engine.options import shows_average
from steprule.engine.state.creating import create_state
from steprule.engine.state.members import all_members
from steprule.program import copies_weight
from steprule.storage.average import AVERAGE_COUNT
from steprule.storage.noise import SEED, UNDRAWN
from steprule.torch.arrays import local
from steprule.torch.shards import TorchProcesses


def is_priming(engine: Engine, processes: TorchProcesses, inputs: StepInputs, is_first_step: bool) -> bool:
    """A warm-up may start at the rate 0 too, and then the real gradients may all be in other processes."""
    for group in inputs.groups:
        rate = group.get("lr")
        if engine.host.devices.is_on_device(rate) or not (isinstance(rate, float | torch.Tensor) and _is_zero(rate)):
            return False
    grads = [grad for grad in inputs.grads if grad is not None]
    counts = [float(bool(inputs.state) or not all(map(_is_zero, grads))), float(len(grads))]
    # Ranks that hold other parameters may have state when this one has none, so later on they would not be asked.
    others = [processes.norm_peers] if is_first_step and processes.norm_peers else []
    for peers in (*_shard_peers(processes, inputs), *others):
        counts = list(map(float, processes.add_numbers(counts, peers)))
    doubts, gradients = counts
    return gradients > 0 and not doubts


def _is_zero(value: torch.Tensor | float) -> bool:
    if not isinstance(value, torch.Tensor):
        return value == 0
    values = local(value._values() if value.is_sparse else value.resolve_conj())
    return values.is_meta or (values.layout == torch.strided and not values.any())


def _shard_peers(processes: TorchProcesses, inputs: StepInputs) -> list[Hashable]:
    found: dict[Hashable, None] = {}
    for param in inputs.params:
        # The step itself says what is wrong.
        with suppress(ValueError):
            found |= {split.peers: None for split in processes.sharding(param) or ()}
    return list(found)


def prime(engine: Engine, inputs: StepInputs) -> None:
    """A window takes no batch, and a rule that starts from a copy of the weights stays before its first step."""
    members = all_members(engine, inputs.groups, inputs.state)
    only_creates = inputs.groups[0]["accumulate"] > 1 or shows_average(inputs.groups)
    waiting = {
        member.param: member
        for member in members
        if member.param.grad is not None and (only_creates or copies_weight(member.variant))
    }
    if not only_creates:
        grads = [None if param in waiting else grad for param, grad in zip(inputs.params, inputs.grads, strict=True)]
        engine.step(inputs._replace(grads=grads))
    for state in inputs.state.values():
        for key, value in ((AVERAGE_COUNT.key, 0), (SEED, UNDRAWN)):
            if key in state:
                state[key].fill_(value)
    create_state(waiting.values(), inputs.state)
    # The seeds are drawn with a new plan.
    engine.plan = None
