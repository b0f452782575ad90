"""Does a storage format change what a pretrained model learns? Fine-tunes one in each, on the same batches.

    python benchmarks/fine_tuning.py DATA_FOLDER

The model is downloaded by `transformers`. The rate is constant, so one run gives the loss after each number of steps.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import steprule.torch as optim

WINDOW, BATCH, VALIDATION_WINDOWS = 64, 2, 48
PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)


class WideProducts(TorchDispatchMode):
    """Multiplies bfloat16 matrices in float32 and rounds once, as hardware does. torch's emulation takes hours."""

    def __torch_dispatch__(self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None):
        if function.overloadpacket in PRODUCTS and args[0].dtype == torch.bfloat16:
            return function(*(each.float() for each in args), **(kwargs or {})).bfloat16()
        return function(*args, **(kwargs or {}))


class Format(NamedTuple):
    weights: torch.dtype
    optimizer: Callable[..., torch.optim.Optimizer] = optim.AdamW
    autocast: bool = False
    # Whether the run holds more of each weight than its forward pass sees.
    hides_bits: bool = False


STOCHASTIC = partial(optim.AdamW, weight_rounding="stochastic")
FORMATS = {
    "default": Format(torch.bfloat16, hides_bits=True),
    "stochastic": Format(torch.bfloat16, partial(STOCHASTIC, state_dtype="bfloat16")),
    "float32": Format(torch.float32),
    "autocast": Format(torch.float32, autocast=True, hides_bits=True),
    "torch": Format(torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "stochastic-int8": Format(torch.bfloat16, partial(STOCHASTIC, state_dtype="int8")),
}


def shuffled_windows(path: Path, model_name: str, seed: int) -> Tensor:
    tokens = torch.tensor(AutoTokenizer.from_pretrained(model_name)(path.read_text(), verbose=False).input_ids)
    windows = tokens.unfold(0, WINDOW, WINDOW)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(seed))]


def loss(model: nn.Module, batch: Tensor, autocast: bool) -> Tensor:
    with torch.autocast("cpu", enabled=autocast):
        return model(batch, labels=batch).loss


@torch.no_grad()
def validation_loss(model: nn.Module, windows: Tensor, autocast: bool = False) -> float:
    with WideProducts():
        return torch.stack([loss(model, batch, autocast) for batch in windows.split(8)]).mean().item()


def losses(chosen: Format, args: argparse.Namespace, training: Tensor, validation: Tensor) -> Iterator[str]:
    """The validation loss of the model as it runs and, in brackets, of its weights in float32."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=chosen.weights, attn_implementation="eager")
    optimizer = chosen.optimizer(model.parameters(), lr=args.lr)
    for step, batch in enumerate(training.split(BATCH)[: max(args.steps)], 1):
        optimizer.zero_grad()
        with WideProducts():
            loss(model, batch, chosen.autocast).backward()
        optimizer.step()
        if step in args.steps:
            found = f"{validation_loss(model, validation, chosen.autocast):.3f}"
            if chosen.hides_bits:
                wide = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
                wide.load_state_dict(optimizer.float32_state_dict(model))
                found += f" ({validation_loss(wide, validation):.3f})"
            yield found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds ptb.train.txt and ptb.valid.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--steps", nargs="+", type=int, default=[60, 300])
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--seed", type=int, default=0, help="chooses the batches")
    args = parser.parse_args()
    torch.set_num_threads(1)
    training = shuffled_windows(args.folder / "ptb.train.txt", args.model, args.seed)
    validation = shuffled_windows(args.folder / "ptb.valid.txt", args.model, 0)[:VALIDATION_WINDOWS]
    if not 0 < min(args.steps) <= max(args.steps) <= len(training) // BATCH:
        parser.error(f"--steps must be from 1 to {len(training) // BATCH}, which is one pass over the text")

    pretrained = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(f"Validation loss at the start: {validation_loss(pretrained, validation):.3f}\n")
    del pretrained
    headings = [f"After {steps} steps" for steps in sorted(set(args.steps))]
    print(f"| Format | {' | '.join(headings)} |\n|---|{'---|' * len(headings)}", flush=True)
    for name in args.formats:
        print(f"| {name} | {' | '.join(losses(FORMATS[name], args, training, validation))} |", flush=True)


if __name__ == "__main__":
    main()
