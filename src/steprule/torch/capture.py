"""What a CUDA graph needs of the groups. It replays only what ran on the device."""

from collections.abc import Sequence

import torch

from steprule.engine.inputs import Group
from steprule.engine.planning.plan import Plan
from steprule.rules.settings import ANY, check_setting


def keep_rates_on_device(groups: Sequence[Group]) -> None:
    """Schedulers write into a tensor rate in place, which is how a replayed graph sees them."""
    for group in groups:
        if device := _device_lacking_rate(group):
            rate = group["lr"]
            is_tensor = isinstance(rate, torch.Tensor)
            # Once it is on the device, nothing reads it to check it.
            if not is_tensor or rate.is_cpu:
                check_setting("lr", rate.item() if hasattr(rate, "item") else rate, ANY)
            group["lr"] = rate.to(device) if is_tensor else torch.full((), rate, dtype=torch.float64, device=device)


def _device_lacking_rate(group: Group) -> torch.device | None:
    if not (group.get("capturable") and "lr" in group):
        return None
    device = next((param.device for param in group["params"] if param.is_cuda), None)
    return None if getattr(group["lr"], "device", None) == device else device


def with_plain_rates(group: Group) -> Group:
    """For a checkpoint: torch's fused optimizers refuse a float64 rate. Schedulers keep copies, as "initial_lr"."""
    rates = ((name, value) for name, value in group.items() if name == "lr" or name.endswith("_lr"))
    return group | {name: rate.item() for name, rate in rates if group.get("capturable") and _is_ours(rate)}


def _is_ours(rate: object) -> bool:
    return isinstance(rate, torch.Tensor) and rate.is_cuda and rate.dtype == torch.float64


def check_capture(groups: Sequence[Group], params: list[torch.Tensor], plan: Plan | None) -> None:
    """A graph would replay the zeroing of new state too."""
    if not all(group["capturable"] for group in groups):
        raise RuntimeError("to capture a step in a CUDA graph, construct the optimizer with capturable=True")
    fused = {id(entry.param) for entry in plan.entries if entry.route.path == "gpu"} if plan else set()
    if any(param.grad is not None and id(param) not in fused for param in params):
        raise RuntimeError("before capturing a CUDA graph, every parameter must have taken a fused step on the GPU")
    if any(map(_device_lacking_rate, groups)):
        raise RuntimeError(
            "a CUDA graph would never see this learning rate change, as it is not on the device: "
            "take a step before you capture, and from then on set it with group['lr'].fill_(rate)"
        )
