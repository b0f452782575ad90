"""Whatever a user does between steps, in whatever order, the optimizer follows a plain float64 model.

Formats that round cannot follow it closely. They must give the very bits of a run that nothing has interrupted.
"""

import copy

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from recurrences import Recurrence, with_eps
from saving import COPIES, LOADS, Forwarding
from support import as_float64, assert_identical, parameters, randn, run
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import steprule.torch as optim

# Each combination has kernels of its own to compile, so they are listed and not drawn.
PLAIN = [
    ("NAdam", {}, {"max_grad_norm": 2.0}),
    ("Adam", {"amsgrad": True}, {"ema_decay": 0.7}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2}, {}),
    ("SGD", {"momentum": 0.9}, {"accumulate": 2, "max_grad_norm": 2.0, "ema_decay": 0.7}),
    ("Adagrad", {}, {"accumulate": 3}),
]
seeds = st.integers(0, 999)


class Model:
    """Recurrences, with what acts on all of them together: the window, the clip and the moving average."""

    def __init__(self, accumulate=1, max_grad_norm=np.inf, ema_decay=None):
        self.window, self.limit, self.decay = accumulate, max_grad_norm, ema_decay
        self.runs, self.sums, self.averages, self.batches = [], {}, {}, 0

    def step(self, grads, rates):
        for at, grad in grads.items():
            self.sums[at] = self.sums.get(at, 0) + grad
        self.batches += 1
        if self.batches == self.window:
            self.flush(rates)

    def flush(self, rates):
        if not self.batches:
            return
        norm = np.sqrt(sum(np.sum(each**2) for each in self.sums.values())) / self.batches
        for at, total in self.sums.items():
            if self.averages:
                self.averages.setdefault(at, self.runs[at].p)
            self.runs[at].step(total / self.batches * min(1, self.limit / (norm + 1e-6)), rates[at])
        if self.decay:
            begun = self.averages or {at: self.runs[at].p for at in self.sums}
            self.averages = {at: self.decay * old + (1 - self.decay) * self.runs[at].p for at, old in begun.items()}
        self.sums, self.batches = {}, 0


class Training(RuleBasedStateMachine):
    @initialize(choice=st.sampled_from(PLAIN))
    def start(self, choice):
        self.name, extra, options = choice
        self.settings = {"lr": 0.01, **extra, **with_eps(self.name, 1e-3)}
        self.optimizer = getattr(optim, self.name)([randn(3, 4)], **self.settings, **options)
        self.model, self.saved = Model(**options), None
        self.model.runs.append(Recurrence(self.name, as_float64(randn(3, 4)), **self.settings))

    def pick(self, seed):
        return parameters(self.optimizer)[seed % len(self.model.runs)]

    def rates(self):
        return [group["lr"] for group in self.optimizer.param_groups]

    @rule(seed=seeds, count=st.integers(1, 3))
    def steps(self, seed, count):
        rng = np.random.default_rng(seed)
        for _ in range(count):
            weights = parameters(self.optimizer)
            for at, weight in enumerate(weights):
                # Until an average has begun, the first weight always has a gradient.
                has_grad = rng.random() < 0.8 or (at == 0 and self.model.decay and not self.model.averages)
                weight.grad = torch.tensor(rng.normal(size=weight.shape)).to(weight.dtype) if has_grad else None
            grads = {at: as_float64(weight.grad) for at, weight in enumerate(weights) if weight.grad is not None}
            self.model.step(grads, self.rates())
            self.optimizer.step()

    @rule()
    def flush(self):
        self.model.flush(self.rates())
        self.optimizer.flush()

    @rule(shape=st.sampled_from([(1, 1), (5, 9), (0, 2)]), decay=st.sampled_from([0, 0.1]), is_other=st.booleans())
    def add_group(self, shape, decay, is_other):
        name, given = ("RMSprop", {"lr": 0.01, "eps": 1e-3}) if is_other else (self.name, self.settings)
        self.optimizer.add_param_group({"params": randn(*shape), "rule": name, "weight_decay": decay, **given})
        self.model.runs.append(Recurrence(name, as_float64(randn(*shape)), weight_decay=decay, **given))
        self.saved = None

    @rule(seed=seeds)
    def change_rate(self, seed):
        self.optimizer.param_groups[seed % len(self.model.runs)]["lr"] = seed / 1e4

    @rule(seed=seeds, dtype=st.sampled_from([torch.float32, torch.float64]), layout=st.integers(0, 2))
    def replace_weight(self, seed, dtype, layout):
        weight = self.pick(seed)
        values = weight.data.to(dtype, copy=True)
        weight.grad, weight.data = (
            None,
            [values, values.t().contiguous().t(), torch.stack([values] * 2, -1)[..., 0]][layout],
        )

    @rule(seed=seeds)
    def replace_state(self, seed):
        weight = self.pick(seed)
        self.optimizer.state[weight] = {key: value.clone() for key, value in self.optimizer.state[weight].items()}

    @rule()
    def save(self):
        self.saved = copy.deepcopy((self.optimizer.state_dict(), self.model))

    @precondition(lambda self: self.saved)
    @rule(is_wrapped=st.booleans())
    def load(self, is_wrapped):
        (Forwarding(self.optimizer) if is_wrapped else self.optimizer).load_state_dict(self.saved[0])
        self.model = copy.deepcopy(self.saved[1])
        for weight, each in zip(parameters(self.optimizer), self.model.runs, strict=True):
            weight.copy_(torch.tensor(each.p))

    @rule(way=st.sampled_from(list(COPIES)))
    def continue_in_a_copy(self, way):
        self.optimizer = COPIES[way](self.optimizer, None)

    def assert_weights(self, expected):
        for at, (weight, each) in enumerate(zip(parameters(self.optimizer), self.model.runs, strict=True)):
            np.testing.assert_allclose(as_float64(weight), expected.get(at, each.p), atol=2e-5)

    @invariant()
    def weights_and_averages_follow_the_model(self):
        self.assert_weights({})
        if self.model.decay:
            with self.optimizer.averaged_weights():
                self.assert_weights(self.model.averages)


INT8, STOCHASTIC = {"state_dtype": "int8"}, {"weight_rounding": "stochastic"}
# The optimizer, its second group's rule, the matrix's dtype, and the options.
ROUNDED = [
    ("AdamW", "sgd", torch.float32, {**INT8, "max_grad_norm": 2.0}),
    ("SGD", "sgd", torch.bfloat16, {"momentum": 0.9, "dampening": 0.2}),
    ("Lion", "adamw", torch.bfloat16, {**INT8, **STOCHASTIC, "accumulate": 2, "ema_decay": 0.7}),
    ("ScheduleFreeAdamW", "schedulefreeadamw", torch.bfloat16, {}),
    ("ScheduleFreeAdamW", "asgd", torch.float16, {**INT8, "accumulate": 2}),
    ("Muon", "schedulefreeadamw", torch.bfloat16, {"state_dtype": "bfloat16", **STOCHASTIC}),
]


class Interruptions(RuleBasedStateMachine):
    """`pair` is a model and its optimizer, to which everything happens. `twin` only trains."""

    @initialize(choice=st.sampled_from(ROUNDED), is_primed=st.booleans(), has_float32=st.booleans())
    def start(self, choice, is_primed, has_float32):
        self.choice, self.has_float32, self.is_transposed, self.count = choice, has_float32, False, 0
        self.pair, self.twin = self.build(seed=1), self.build(seed=2)
        pretrained = self.build(seed=3)[0].state_dict()
        for model, optimizer in (self.pair, self.twin):
            if is_primed:
                get_state_dict(model, optimizer)
            model.load_state_dict(pretrained)

    def build(self, seed):
        name, second, dtype, options = self.choice
        model = nn.ParameterList([randn(4, 128, seed=seed, dtype=dtype), randn(5, seed=seed)])
        self.lay_out(model)
        groups = [{"params": [model[0]]}, {"params": [model[1]], "rule": second}]
        optimizer = getattr(optim, name)(groups, lr=0.02, **options)
        if self.has_float32:
            optimizer.load_float32_state_dict(model, {"0": randn(4, 128), "1": randn(5)})
        return model, optimizer

    def lay_out(self, model):
        model[0].data = model[0].data.t().contiguous().t() if self.is_transposed else model[0].data.contiguous()

    @rule(count=st.integers(1, 3), is_inferring=st.booleans())
    def steps(self, count, is_inferring):
        if hasattr(self.pair[1], "train"):
            self.pair[1].train()
        with torch.inference_mode(is_inferring):
            run(self.pair[1], count, self.count)
        run(self.twin[1], count, self.count)
        self.pair[1].zero_grad(), self.twin[1].zero_grad()
        self.count += count
        assert_identical(*([*each.float32_state_dict(model).values()] for model, each in (self.pair, self.twin)))

    @rule(way=st.sampled_from([*LOADS, *COPIES]), is_wrapped=st.booleans(), transposes=st.booleans())
    def resume(self, way, is_wrapped, transposes):
        if "dcp" in way:
            # Before the first step, saving in this way is a step.
            get_state_dict(*self.twin)
        if transposes and way in LOADS:
            self.is_transposed ^= True
            self.lay_out(self.twin[0])
            self.twin[1].load_state_dict(self.twin[1].state_dict())
        model, optimizer = self.build(seed=4)
        if way in COPIES:
            self.pair = COPIES[way](self.pair, None)
        else:
            LOADS[way](self.pair, (model, Forwarding(optimizer) if is_wrapped else optimizer))
            self.pair = model, optimizer
        self.steps(1, is_inferring=False)

    @precondition(lambda self: hasattr(self.pair[1], "eval"))
    @rule()
    def evaluate(self):
        self.pair[1].eval()

    @precondition(lambda self: self.choice[1] == "schedulefreeadamw" and self.choice[0] != "Muon")
    @rule()
    def resume_with_the_model_in_the_other_mode(self):
        (model, optimizer), (new_model, new_optimizer) = self.pair, self.build(seed=4)
        new_model.load_state_dict(model.state_dict())
        optimizer.train() if optimizer.param_groups[0]["shows_average"] else optimizer.eval()
        new_optimizer.load_state_dict(optimizer.state_dict())
        self.pair = new_model, new_optimizer

    @precondition(lambda self: "ema_decay" in self.choice[3] or self.choice[1] in ("schedulefreeadamw", "asgd"))
    @rule(is_wrapped=st.booleans())
    def look_at_the_average(self, is_wrapped):
        optimizer = Forwarding(self.pair[1]) if is_wrapped else self.pair[1]
        with torch.inference_mode(), optimizer.averaged_weights(), self.twin[1].averaged_weights():
            assert_identical(list(self.pair[0]), list(self.twin[0]))


TestTraining, TestInterruptions = Training.TestCase, Interruptions.TestCase
TestTraining.settings = settings(
    max_examples=40, stateful_step_count=25, deadline=None, derandomize=True, database=None
)
TestInterruptions.settings = settings(TestTraining.settings, max_examples=60, stateful_step_count=8)
