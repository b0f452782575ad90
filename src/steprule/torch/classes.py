"""The optimizers, under torch.optim's names."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from steprule import constructors, helptext
from steprule.engine.averaging import Modes
from steprule.engine.several_rules import rule_of
from steprule.engine.state.creating import create_state
from steprule.engine.state.members import all_members
from steprule.torch.inheritance import DropIn
from steprule.torch.modes import all_params, without_autograd


class SGD(constructors.SGD[ParamsT, Tensor], DropIn, torch.optim.SGD):
    pass


class Adagrad(constructors.Adagrad[ParamsT, Tensor], DropIn, torch.optim.Adagrad):
    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        super()._configure(params, given)
        # torch makes this state at once, so that it can be shared between processes.
        with without_autograd(all_params(self.param_groups)):
            create_state(all_members(self._engine, self.param_groups, self.state), self.state)

    def share_memory(self) -> None:
        for state in self.state.values():
            for value in state.values():
                value.share_memory_()


class RMSprop(constructors.RMSprop[ParamsT, Tensor], DropIn, torch.optim.RMSprop):
    pass


class Adam(constructors.Adam[ParamsT, Tensor], DropIn, torch.optim.Adam):
    pass


class AdamW(constructors.AdamW[ParamsT, Tensor], Adam, torch.optim.AdamW):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, a checkpoint from Adam does not turn AdamW into Adam.
        for group in self.param_groups:
            if rule_of(group, self.rule) is self.rule:
                group["decoupled_weight_decay"] |= self.defaults["decoupled_weight_decay"]


class Adamax(constructors.Adamax[ParamsT, Tensor], DropIn, torch.optim.Adamax):
    pass


class NAdam(constructors.NAdam[ParamsT, Tensor], DropIn, torch.optim.NAdam):
    pass


class NAdamax(constructors.NAdamax[ParamsT, Tensor], DropIn):
    pass


class Lamb(constructors.Lamb[ParamsT, Tensor], DropIn):
    pass


class Muon(constructors.Muon[ParamsT, Tensor], DropIn, torch.optim.Muon):
    pass


class RAdam(constructors.RAdam[ParamsT, Tensor], DropIn, torch.optim.RAdam):
    pass


class Adadelta(constructors.Adadelta[ParamsT, Tensor], DropIn, torch.optim.Adadelta):
    pass


class ASGD(constructors.ASGD[ParamsT, Tensor], DropIn, torch.optim.ASGD):
    pass


class Rprop(constructors.Rprop[ParamsT, Tensor], DropIn, torch.optim.Rprop):
    pass


class SparseAdam(constructors.SparseAdam[ParamsT, Tensor], DropIn, torch.optim.SparseAdam):
    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        super()._configure(params, {"lazy": True, **given})
        for kind, is_refused, reason in (
            ("Sparse", lambda param: param.is_sparse, "requires dense parameter tensors"),
            ("Complex", torch.is_complex, "does not support complex parameters"),
        ):
            places = [
                [at, index]
                for at, group in enumerate(self.param_groups)
                for index, param in enumerate(group["params"])
                if is_refused(param) and rule_of(group, self.rule) is self.rule
            ]
            if places:
                raise ValueError(f"{kind} params at indices {places}: SparseAdam {reason}")

    def _run(self, flush: bool) -> None:
        own = (group for group in self.param_groups if group.get("lazy") and rule_of(group, self.rule) is self.rule)
        grads = (param.grad for group in own for param in group["params"])
        if any(grad is not None and not grad.is_sparse for grad in grads):
            raise RuntimeError("SparseAdam does not support dense gradients, please consider Adam instead")
        super()._run(flush)


class Adafactor(constructors.Adafactor[ParamsT, Tensor], DropIn, torch.optim.Adafactor):
    pass


class Lion(constructors.Lion[ParamsT, Tensor], DropIn):
    pass


class Ftrl(constructors.Ftrl[ParamsT, Tensor], DropIn):
    pass


class ScheduleFreeAdamW(constructors.ScheduleFreeAdamW[ParamsT, Tensor], Modes, DropIn):
    pass


class _Custom(constructors.Custom[ParamsT, Tensor], DropIn):
    pass


_BUILT_IN = [
    SGD, Adagrad, RMSprop, Adam, AdamW, Adamax, NAdam, NAdamax, Lamb, RAdam, Adadelta, ASGD, Rprop, SparseAdam,
    Adafactor, Lion, Ftrl, ScheduleFreeAdamW, Muon,
]  # fmt: skip
from_rule = constructors.ClassMaker(helptext.TORCH, _Custom, _BUILT_IN)
