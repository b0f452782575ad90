"""Does a storage format change what a model learns? Trains one small language model in each, over paired seeds.

    python benchmarks/precision_ptb.py DATA_FOLDER

The model and its training are those of examples/muon_treebank.py. A seed fixes the first weights and the batches, so
two formats differ in nothing else. A bfloat16 model also runs forward and backward in bfloat16. A float16 model has
float16 weights and gradients but computes in float32, as most CPUs multiply float16 very slowly.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import steprule.torch as optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from muon_treebank import STEPS, LanguageModel, muon_with_adamw, perplexity, read_windows, train


def adamw(model: nn.Module, library: Any = optim, **options: Any) -> optim.Optimizer:
    return library.AdamW(model.parameters(), lr=2e-3, weight_decay=0.1, **options)


def adafactor(model: nn.Module, library: Any = optim, **options: Any) -> optim.Optimizer:
    return library.Adafactor(model.parameters(), lr=0.03, **options)


class Format(NamedTuple):
    name: str
    weights: torch.dtype
    options: dict[str, Any]


STOCHASTIC = {"weight_rounding": "stochastic"}
FLOAT32 = Format("float32", torch.float32, {})
BFLOAT16 = Format("bfloat16 weights", torch.bfloat16, {})
COMPACT = Format("bfloat16 weights, int8 state", torch.bfloat16, {"state_dtype": "int8"})
IN_TORCH = Format("torch.optim on bfloat16 weights", torch.bfloat16, {"library": torch.optim})
# Each optimizer's first format is the one that the others are held against.
CASES: dict[str, tuple[Callable[..., optim.Optimizer], list[Format]]] = {
    "adamw": (
        adamw,
        [
            FLOAT32,
            Format("bfloat16 state", torch.float32, {"state_dtype": "bfloat16"}),
            Format("int8 state", torch.float32, {"state_dtype": "int8"}),
            BFLOAT16,
            COMPACT,
            Format(
                "stochastic bfloat16 weights, bfloat16 state", torch.bfloat16, STOCHASTIC | {"state_dtype": "bfloat16"}
            ),
            Format("stochastic bfloat16 weights, int8 state", torch.bfloat16, STOCHASTIC | {"state_dtype": "int8"}),
            Format("float16 weights", torch.float16, {"fused": True}),
            IN_TORCH,
        ],
    ),
    "muon": (muon_with_adamw, [FLOAT32, COMPACT]),
    "adafactor": (adafactor, [FLOAT32, BFLOAT16, IN_TORCH]),
}


class ComputingInFloat32(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        widened = {name: weight.float() for name, weight in self.model.named_parameters()}
        return torch.func.functional_call(self.model, widened, windows)


def trained(
    make: Callable[..., optim.Optimizer], chosen: Format, seed: int, steps: int, text: torch.Tensor
) -> nn.Module:
    torch.manual_seed(seed)
    model: nn.Module = LanguageModel().to(chosen.weights)
    if chosen.weights == torch.float16:
        model = ComputingInFloat32(model)
    train(model, make(model, **chosen.options), text, steps)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="holds ptb.train.txt, ptb.valid.txt and ptb.test.txt")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    training, validation = read_windows(args.folder)

    print("| Case | Format | Validation perplexity by seed | Mean | Against float32, by seed |\n|---|---|---|---|---|")
    for case in args.cases:
        (make, formats), reference = CASES[case], []
        for chosen in formats:
            models = (trained(make, chosen, seed, args.steps, training) for seed in range(args.seeds))
            found = [perplexity(model, validation) for model in models]
            reference = reference or found
            values = ", ".join(f"{value:.2f}" for value in found)
            gaps = ", ".join(f"{value / base - 1:+.2%}" for value, base in zip(found, reference, strict=True))
            print(f"| {case} | {chosen.name} | {values} | {statistics.mean(found):.2f} | {gaps} |", flush=True)


if __name__ == "__main__":
    main()
