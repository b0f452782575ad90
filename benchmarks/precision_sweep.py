"""Does compact state move weights as far as float32 state? Sweeps rules and settings over awkward gradients.

    python benchmarks/precision_sweep.py [--state-dtype bfloat16] [--steps 20000] [WORD ...]

Each column is a kind of gradient, with blocks of its own, and both runs get the same gradients. Some kinds have odd
elements, which are left out of the figures. A cell gives the distance that the others travelled, as a share of their
distance with float32 state. A star marks a cell that is off by more than 5%.

In the headings, "dec" is decades of scale within a block, "on" a fault that lasts, and ", 0" gradients with no mean.
"""

import argparse
import math
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import steprule.torch as optim

BLOCKS, WIDTH, ONSET = 8, 128, 50
OWN_RULES = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_rules.py"))


class Kind(NamedTuple):
    """Gradients are `scale * (mean + noise)`. From step ONSET, for `lasts` steps, the odd ones are times `factor`."""

    scale: float = 1.0
    decades: float = 0.0
    mean: float = 0.5
    density: float = 1.0
    odd: int = 0
    factor: float = 1.0
    lasts: float = math.inf


KINDS = {
    "plain": Kind(),
    "noise": Kind(mean=0.0),
    "steady": Kind(mean=10.0),
    "steadier": Kind(mean=30.0),
    "5 dec": Kind(decades=5),
    "12 dec": Kind(scale=1e6, decades=12),
    "sparse": Kind(density=0.02),
    "dead": Kind(odd=1, factor=0.0),
    "64 dead": Kind(odd=64, factor=0.0),
    "dead, 0": Kind(mean=0.0, odd=1, factor=0.0),
    "1e6": Kind(odd=1, factor=1e6, lasts=1),
    "1e12": Kind(odd=1, factor=1e12, lasts=1),
    "1e12, 0": Kind(mean=0.0, odd=1, factor=1e12, lasts=1),
    "1e12 on": Kind(odd=3, factor=1e12),
    "1e18": Kind(scale=1e-4, odd=1, factor=1e22, lasts=1),
    "1e25": Kind(odd=1, factor=1e25, lasts=1),
    "inf": Kind(odd=1, factor=math.inf, lasts=1),
    "nan on": Kind(odd=1, factor=math.nan),
}
BETAS = [(0.9, 0.999), (0.9, 0.95), (0.99, 0.95), (0.9, 0.5), (0.0, 0.999), (0.9, 0.99999), (0.999, 0.999)]
CASES: list[tuple[str, dict[str, Any]]] = [
    *((name, {"betas": betas}) for name in ("Adam", "Adamax") for betas in BETAS),
    *(("Adam", {"amsgrad": True, "betas": betas}) for betas in BETAS),
    *(("Adam", {"betas": betas}) for betas in [(0.99, 0.981), (0.999, 0.9981), (0.97, 0.95)]),
    ("Adam", {"amsgrad": True, "convention": "optax"}),
    ("Adam", {"eps": 1e-3, "weight_decay": 0.01}),
    ("AdamW", {"convention": "keras"}),
    ("AdamW", {"convention": "textbook"}),
    *((name, {"betas": betas}) for name in ("NAdam", "NAdamax", "ADABELIEF") for betas in BETAS[:3:2]),
    ("Adagrad", {}),
    ("Adagrad", {"convention": "keras"}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True}),
    ("RMSprop", {"momentum": 0.9, "centered": True, "convention": "keras"}),
    ("RMSprop", {"momentum": 0.99, "convention": "tf1"}),
    *(("SGD", {"momentum": momentum}) for momentum in (0.9, 0.98, 0.99, 0.999)),
    ("SGD", {"momentum": 0.9, "nesterov": True, "convention": "keras"}),
    ("LION", {}),
]


def column(field: str) -> torch.Tensor:
    return torch.tensor([getattr(kind, field) for kind in KINDS.values()]).reshape(-1, 1, 1)


SHAPE = (len(KINDS), BLOCKS, WIDTH)
IS_ODD = torch.arange(WIDTH).expand(SHAPE) < column("odd")
SCALES = column("scale") * 10 ** (-column("decades") * torch.rand(SHAPE, generator=torch.Generator().manual_seed(0)))


def gradients(steps: int) -> Iterator[torch.Tensor]:
    generator = torch.Generator().manual_seed(1)
    mean, density, factor, lasts = map(column, ("mean", "density", "factor", "lasts"))
    for step in range(steps):
        gradient = (torch.randn(SHAPE, generator=generator) + mean) * SCALES
        gradient *= torch.rand(SHAPE, generator=generator) < density
        acts = (step >= ONSET) & (step < ONSET + lasts)
        yield torch.where(IS_ODD & acts, gradient * factor, gradient)


def optimizer_class(name: str) -> Callable[..., torch.optim.Optimizer]:
    return optim.from_rule(OWN_RULES[name]) if name in OWN_RULES else getattr(optim, name)


def travel_ratios(name: str, compact: torch.Tensor, exact: torch.Tensor) -> list[float]:
    # SGD's distance is in proportion to the gradient, so the large elements would hide the small ones.
    unit = SCALES if name == "SGD" else 1
    got, right = (torch.where(IS_ODD, 0, weights / unit).abs().sum((1, 2)) for weights in (compact, exact))
    return (got / right).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="run only the rows that hold one of these")
    parser.add_argument("--state-dtype", default="int8")
    parser.add_argument("--steps", type=int, default=3000)
    args = parser.parse_args()
    torch.set_num_threads(1)
    runs = []
    for name, settings in CASES:
        label = f"{name} " + " ".join(key if value is True else str(value) for key, value in settings.items())
        if not args.words or any(word in label for word in args.words):
            weights = [torch.zeros(SHAPE), torch.zeros(SHAPE)]
            groups = [{"params": weights[:1], "state_dtype": args.state_dtype}, {"params": weights[1:]}]
            runs.append((label, name, weights, optimizer_class(name)(groups, lr=1e-3, **settings)))
    for gradient in gradients(args.steps):
        for _, _, weights, optimizer in runs:
            weights[0].grad = weights[1].grad = gradient
            optimizer.step()
    print(" " * 32 + "".join(f"{kind:>8}" for kind in KINDS))
    for label, name, weights, _ in runs:
        cells = (f"{ratio:7.3g}{' ' if abs(ratio - 1) <= 0.05 else '*'}" for ratio in travel_ratios(name, *weights))
        print(f"{label:33}" + "".join(cells))


if __name__ == "__main__":
    main()
