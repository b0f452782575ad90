"""The optimizers, under torch.optim's names."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from steprule import constructors, helptext
from steprule.engine.several_rules import rule_of
from steprule.torch.inheritance import DropIn


class SGD(constructors.SGD[ParamsT, Tensor], DropIn, torch.optim.SGD):
    pass


class Adagrad(constructors.Adagrad[ParamsT, Tensor], DropIn, torch.optim.Adagrad):
    @torch.no_grad()
    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        super()._configure(params, given)
        # torch makes this state at once, so that it can be shared between processes.
        self._engine.groups.refresh(self.param_groups)
        self._engine.planner.create_state(self.param_groups, self.state)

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


class _Custom(constructors.Custom[ParamsT, Tensor], DropIn):
    pass


from_rule = constructors.ClassMaker(
    helptext.TORCH, _Custom, [SGD, Adagrad, RMSprop, Adam, AdamW, Adamax, NAdam, NAdamax, Lamb, Muon]
)
