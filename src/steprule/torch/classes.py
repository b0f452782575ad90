"""The optimizers, under torch.optim's names."""

from typing import Any

import torch

from steprule.engine import signatures
from steprule.torch.optimizer import RuleOptimizer


class SGD(signatures.SGD, RuleOptimizer):
    pass


class Adagrad(signatures.Adagrad, RuleOptimizer):
    @torch.no_grad()
    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        super()._configure(params, given)
        # torch makes this state at once, so that it can be shared between processes.
        self._engine.table.refresh(self.param_groups)
        self._engine.survey.create_state(self.param_groups, self.state)

    def share_memory(self) -> None:
        for state in self.state.values():
            for value in state.values():
                value.share_memory_()


class RMSprop(signatures.RMSprop, RuleOptimizer):
    pass


class Adam(signatures.Adam, RuleOptimizer):
    pass


class AdamW(signatures.AdamW, Adam):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, a checkpoint from Adam does not turn AdamW into Adam.
        for group in self.param_groups:
            group["decoupled_weight_decay"] |= self.defaults["decoupled_weight_decay"]


class Adamax(signatures.Adamax, RuleOptimizer):
    pass


class NAdam(signatures.NAdam, RuleOptimizer):
    pass


class NAdamax(signatures.NAdamax, RuleOptimizer):
    pass


from_rule = signatures.ClassMaker(
    "steprule.torch", RuleOptimizer, [SGD, Adagrad, RMSprop, Adam, AdamW, Adamax, NAdam, NAdamax]
)
