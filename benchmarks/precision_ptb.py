"""Does a storage format change what a model learns? Trains one small language model in each, over paired seeds.

    python benchmarks/precision_ptb.py DATA_FOLDER [WORD ...]

The model is a transformer on the Penn Treebank (Marcus et al., in Mikolov's split). A seed fixes the first weights
and the batches, so two formats differ in nothing else. A bfloat16 model also runs forward and backward in bfloat16.
A float16 model has float16 weights and gradients but computes in float32, as most CPUs multiply float16 very slowly.
"""

import argparse
import math
import statistics
from typing import NamedTuple

import torch
from torch import nn
from tqdm import tqdm

import steprule.torch as optim
from steprule.compare import datasets

WORDS, WIDTH, HEADS, LAYERS, CONTEXT, BATCH = 2000, 128, 4, 1, 32, 16
PEAK_RATE, WEIGHT_DECAY, WARM_UP_SHARE = 2e-3, 0.1, 0.05
# Keeps float16 gradients clear of underflow.
LOSS_SCALE = 1024.0


class Format(NamedTuple):
    weights: torch.dtype
    options: dict[str, object]
    optimizer: type[torch.optim.Optimizer] = optim.AdamW


STOCHASTIC = {"weight_rounding": "stochastic"}
FORMATS = {
    "float32": Format(torch.float32, {}),
    "float32 weights, bfloat16 state": Format(torch.float32, {"state_dtype": "bfloat16"}),
    "float32 weights, int8 state": Format(torch.float32, {"state_dtype": "int8"}),
    "bfloat16 weights": Format(torch.bfloat16, {}),
    "bfloat16 weights, int8 state": Format(torch.bfloat16, {"state_dtype": "int8"}),
    "stochastic bfloat16 weights, bfloat16 state": Format(torch.bfloat16, {**STOCHASTIC, "state_dtype": "bfloat16"}),
    "stochastic bfloat16 weights, int8 state": Format(torch.bfloat16, {**STOCHASTIC, "state_dtype": "int8"}),
    "float16 weights": Format(torch.float16, {"fused": True}),
    "bfloat16 in torch.optim": Format(torch.bfloat16, {}, torch.optim.AdamW),
}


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


def loss(model: LanguageModel, windows: torch.Tensor) -> torch.Tensor:
    widened = {name: weight.float() for name, weight in model.named_parameters() if weight.dtype == torch.float16}
    return torch.func.functional_call(model, widened, windows)


def train(chosen: Format, seed: int, steps: int, windows: torch.Tensor) -> LanguageModel:
    torch.manual_seed(seed)
    model = LanguageModel().to(chosen.weights)
    optimizer = chosen.optimizer(model.parameters(), lr=PEAK_RATE, weight_decay=WEIGHT_DECAY, **chosen.options)
    schedule = optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / (WARM_UP_SHARE * steps), 1 - done / steps)
    )
    scaler = torch.amp.GradScaler("cpu", LOSS_SCALE, enabled=chosen.weights == torch.float16)
    epochs = math.ceil(steps * BATCH / len(windows))
    order = torch.cat([torch.randperm(len(windows)) for _ in range(epochs)])
    for batch in order.split(BATCH)[:steps]:
        optimizer.zero_grad()
        scaler.scale(loss(model, windows[batch])).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return model


@torch.no_grad()
def perplexity(model: LanguageModel, windows: torch.Tensor) -> float:
    return math.exp(sum(loss(model, batch).item() * len(batch) for batch in windows.split(BATCH)) / len(windows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="holds ptb.train.txt, ptb.valid.txt and ptb.test.txt")
    parser.add_argument("words", nargs="*", help="beside float32, run only the formats that hold one of these")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    corpus = datasets.keep_frequent(datasets.ptb(args.folder), WORDS)
    training, validation = (torch.from_numpy(text).unfold(0, CONTEXT + 1, CONTEXT) for text in corpus[:2])

    print("| Format | Validation perplexity by seed | Mean | Against float32, by seed |\n|---|---|---|---|")
    found: dict[str, list[float]] = {}
    for name, chosen in FORMATS.items():
        if args.words and name != "float32" and not any(word in name for word in args.words):
            continue
        seeds = tqdm(range(args.seeds), name, leave=False)
        found[name] = [perplexity(train(chosen, seed, args.steps, training), validation) for seed in seeds]
        values = ", ".join(f"{value:.2f}" for value in found[name])
        gaps = ", ".join(f"{value / base - 1:+.2%}" for value, base in zip(found[name], found["float32"], strict=True))
        print(f"| {name} | {values} | {statistics.mean(found[name]):.2f} | {gaps} |", flush=True)


if __name__ == "__main__":
    main()
