"""What the help says differently in each front end."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FrontEnd:
    """descriptions: those that replace the common ones. None marks an argument that this front end refuses.
    example: a program, in which {optimizer} is the constructor and {keywords} are its further arguments.
    special_examples: by a rule's name, where that program would not run.
    """

    module: str
    convention: str
    descriptions: Mapping[str, str | None]
    example: str
    special_examples: Mapping[str, str] = field(default_factory=dict)


TORCH = FrontEnd(
    "steprule.torch",
    "torch",
    {
        "params": "The tensors to optimize, or (name, tensor) pairs, or groups: dicts with 'params' and settings.",
        "lr": "The learning rate: a float, or a tensor of one element.",
    },
    """\
import torch
import steprule.torch
model = torch.nn.Linear(4, 1)
optimizer = {optimizer}(model.parameters(), lr=0.01{keywords})
optimizer.zero_grad()
model(torch.ones(8, 4)).square().mean().backward()
optimizer.step()""",
    {
        "SparseAdam": """\
import torch
import steprule.torch
table = torch.nn.Embedding(100, 4, sparse=True)
optimizer = {optimizer}(table.parameters(), lr=0.01{keywords})
optimizer.zero_grad()
table(torch.tensor([3, 7])).square().mean().backward()
optimizer.step()""",
        "Muon": """\
import torch
import steprule.torch
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer = {optimizer}(steprule.torch.muon_groups(model, lr=0.001), lr=0.01{keywords})
optimizer.zero_grad()
model(torch.ones(8, 4)).square().mean().backward()
optimizer.step()""",
    },
)

NUMPY = FrontEnd(
    "steprule.numpy",
    "torch",
    {
        "params": "A list or dict of arrays to update in place, or a list of groups: dicts with 'params' and settings.",
        "lr": "The learning rate: a float, or a function of the number of updates so far.",
        **dict.fromkeys(("foreach", "fused", "capturable"), "Accepted as in steprule.torch. It changes nothing."),
        "lazy": "Accepted as in steprule.torch. It changes nothing, since NumPy's gradients are dense.",
        "differentiable": "Must be False, since NumPy has no autograd.",
        **dict.fromkeys(("step_in_backward", "norm_group")),
    },
    """\
import numpy as np
import steprule.numpy
weights = np.ones((2, 4))
optimizer = {optimizer}([weights], lr=0.01{keywords})
optimizer.step([2 * weights])""",
)

OPTAX = FrontEnd(
    "steprule.optax",
    "optax",
    {
        "lr": "The learning rate: a number or an optax schedule.",
        "state_dtype": "The dtype in which z is stored. With 16 bits, its small updates are lost.",
    },
    """\
import jax.numpy as jnp
import optax
import steprule.optax
weights = jnp.ones((2, 4))
optimizer = {optimizer}(0.01{keywords})
state = optimizer.init(weights)
updates, state = optimizer.update(2 * weights, state, weights)
weights = optax.apply_updates(weights, updates)""",
)

KERAS = FrontEnd(
    "steprule.keras",
    "keras",
    {
        "lr": "The learning rate: a float, a LearningRateSchedule, or a function of no arguments.",
        "Muon.rms_rate": "The root mean square of a step at a rate of 1. None leaves the step unscaled.",
    },
    """\
import keras
import numpy as np
import steprule.keras
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
optimizer = {optimizer}(learning_rate=0.01{keywords})
model.compile(optimizer, "mse")
history = model.fit(np.ones((8, 4)), np.zeros((8, 1)), verbose=0)""",
)
