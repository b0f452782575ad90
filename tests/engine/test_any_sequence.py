"""Whatever a user does between steps, in whatever order, the optimizer follows a plain float64 model."""

import copy

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from recurrences import Recurrence
from support import as_float64, parameters, randn

import steprule.torch as optim

OPTIMIZERS = [("NAdam", {}), ("Adam", {"amsgrad": True}), ("SGD", {"momentum": 0.9, "dampening": 0.2}), ("Adagrad", {})]
seeds = st.integers(0, 999)


class Training(RuleBasedStateMachine):
    @initialize(choice=st.sampled_from(OPTIMIZERS))
    def start(self, choice):
        self.name, extra = choice
        self.settings = {"lr": 0.01, **extra, **({} if self.name == "SGD" else {"eps": 1e-3})}
        self.optimizer = getattr(optim, self.name)([randn(3, 4)], **self.settings)
        self.models = [Recurrence(self.name, as_float64(randn(3, 4)), **self.settings)]
        self.saved = None

    def pick(self, seed):
        return parameters(self.optimizer)[seed % len(self.models)], self.models[seed % len(self.models)]

    @rule(seed=seeds, count=st.integers(1, 3))
    def steps(self, seed, count):
        rng = np.random.default_rng(seed)
        for _ in range(count):
            for group, model in zip(self.optimizer.param_groups, self.models, strict=True):
                (weight,) = group["params"]
                weight.grad = (
                    torch.tensor(rng.normal(size=weight.shape)).to(weight.dtype) if rng.random() < 0.8 else None
                )
                if weight.grad is not None:
                    model.step(as_float64(weight.grad), group["lr"])
            self.optimizer.step()

    @rule(shape=st.sampled_from([(1, 1), (5, 9), (0, 2)]), decay=st.sampled_from([0, 0.1]))
    def add_group(self, shape, decay):
        self.optimizer.add_param_group({"params": randn(*shape), "weight_decay": decay})
        self.models.append(Recurrence(self.name, as_float64(randn(*shape)), weight_decay=decay, **self.settings))
        self.saved = None

    @rule(seed=seeds)
    def change_rate(self, seed):
        self.optimizer.param_groups[seed % len(self.models)]["lr"] = seed / 1e4

    @rule(seed=seeds, dtype=st.sampled_from([torch.float32, torch.float64]), layout=st.integers(0, 2))
    def replace_weight(self, seed, dtype, layout):
        weight, _ = self.pick(seed)
        values = weight.data.to(dtype, copy=True)
        weight.grad, weight.data = (
            None,
            [values, values.t().contiguous().t(), torch.stack([values] * 2, -1)[..., 0]][layout],
        )

    @rule(seed=seeds)
    def replace_state(self, seed):
        weight, _ = self.pick(seed)
        self.optimizer.state[weight] = {key: value.clone() for key, value in self.optimizer.state[weight].items()}

    @rule()
    def save(self):
        self.saved = copy.deepcopy((self.optimizer.state_dict(), self.models))

    @rule()
    def load(self):
        if self.saved:
            self.optimizer.load_state_dict(self.saved[0])
            self.models = copy.deepcopy(self.saved[1])
            for weight, model in zip(parameters(self.optimizer), self.models, strict=True):
                weight.copy_(torch.tensor(model.p))

    @rule()
    def continue_in_a_copy(self):
        self.optimizer = copy.deepcopy(self.optimizer)

    @invariant()
    def weights_follow_the_model(self):
        for weight, model in zip(parameters(self.optimizer), self.models, strict=True):
            np.testing.assert_allclose(as_float64(weight), model.p, atol=2e-5)


TestTraining = Training.TestCase
TestTraining.settings = settings(
    max_examples=40, stateful_step_count=25, deadline=None, derandomize=True, database=None
)
