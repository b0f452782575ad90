"""Trains a small transformer with one optimizer: Muon for the hidden matrices, AdamW for the rest, and one clip.

python examples/muon_treebank.py FOLDER              in float32
python examples/muon_treebank.py FOLDER --compact    with bfloat16 weights and 8-bit state

FOLDER holds ptb.train.txt, ptb.valid.txt and ptb.test.txt: the Penn Treebank (Marcus et al.) in Mikolov's split.
"""

import argparse
import math
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

import steprule.torch as optim
from steprule.compare import datasets

WORDS, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 2000, 128, 4, 1, 32, 16
STEPS, WARM_UP_SHARE = 1200, 0.05
# Keeps float16 gradients clear of underflow.
LOSS_SCALE = 1024.0


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.output = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean loss of predicting each word of a window from those before it."""
        hidden = self.words(windows[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits = self.output(self.norm(hidden)).float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def muon_with_adamw(model: nn.Module, **options: Any) -> optim.Muon:
    groups = optim.muon_groups(model, lr=2e-3, weight_decay=0.1)
    return optim.Muon(groups, lr=0.01, weight_decay=0.1, max_grad_norm=1.0, **options)


def read_windows(folder: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The training and the validation text, with a window of words in each row."""
    corpus = datasets.keep_frequent(datasets.ptb(folder), WORDS)
    training, validation = (torch.from_numpy(text).unfold(0, CONTEXT + 1, CONTEXT) for text in corpus[:2])
    return training, validation


def train(model: nn.Module, optimizer: optim.Optimizer, windows: torch.Tensor, steps: int) -> None:
    schedule = optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / (WARM_UP_SHARE * steps), 1 - done / steps)
    )
    scaler = torch.amp.GradScaler("cpu", LOSS_SCALE, enabled=next(model.parameters()).dtype == torch.float16)
    epochs = math.ceil(steps * BATCH / len(windows))
    order = torch.cat([torch.randperm(len(windows)) for _ in range(epochs)])
    for batch in tqdm(order.split(BATCH)[:steps], leave=False, disable=None):
        optimizer.zero_grad()
        scaler.scale(model(windows[batch])).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()


@torch.no_grad()
def perplexity(model: nn.Module, windows: torch.Tensor) -> float:
    return math.exp(sum(model(batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--compact", action="store_true")
    parser.add_argument("--steps", type=int, default=STEPS)
    args = parser.parse_args()
    training, validation = read_windows(args.folder)

    torch.manual_seed(0)
    model = LanguageModel().to(torch.bfloat16 if args.compact else torch.float32)
    optimizer = muon_with_adamw(model, state_dtype="int8" if args.compact else None)
    train(model, optimizer, training, args.steps)
    print(optimizer.explain())
    print(f"validation perplexity: {perplexity(model, validation):.2f}")


if __name__ == "__main__":
    main()
