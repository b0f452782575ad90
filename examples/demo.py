"""Trains one network twice, with steprule's fused NAdam and with torch's, and compares accuracy and time.

python examples/demo.py                 scikit-learn's handwritten digits (Alpaydin and Kaynak); needs no download
python examples/demo.py MNIST_FOLDER    MNIST (LeCun, Cortes and Burges), from its four .gz files
"""

import argparse
import time
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import trange

import steprule.torch
from steprule.compare import datasets
from steprule.compare.errors import StudyError


class Examples(NamedTuple):
    pixels: torch.Tensor
    labels: torch.Tensor


class Job(NamedTuple):
    train: Examples
    test: Examples
    batch_size: int
    epochs: int


class Result(NamedTuple):
    accuracy: float
    step_seconds: list[float]
    total_seconds: float
    optimizer: torch.optim.Optimizer


def examples(images, labels, brightest: int) -> Examples:
    return Examples(torch.tensor(images).flatten(1).float() / brightest, torch.tensor(labels))


def digits_job() -> Job:
    images, test_images, labels, test_labels = train_test_split(*load_digits(return_X_y=True), random_state=0)
    return Job(examples(images, labels, 16), examples(test_images, test_labels, 16), batch_size=16, epochs=60)


def mnist_job(folder: str) -> Job:
    train, test = datasets.mnist(folder)
    return Job(examples(*train, 255), examples(*test, 255), batch_size=128, epochs=10)


def network(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))


def train(optim, job: Job) -> Result:
    """`optim` is `steprule.torch` or `torch.optim`. Nothing else differs between the two runs."""
    torch.manual_seed(0)
    model = network(job.train.pixels.shape[1])
    started, step_seconds = time.perf_counter(), []
    optimizer = optim.NAdam(model.parameters())
    schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, job.epochs)
    for _ in (progress := trange(job.epochs, desc=f"{optim.__name__:<14}", unit="epoch")):
        for batch in torch.randperm(len(job.train.labels)).split(job.batch_size):
            optimizer.zero_grad()
            logits = model(job.train.pixels[batch])
            loss = nn.functional.cross_entropy(logits, job.train.labels[batch], label_smoothing=0.1)
            loss.backward()
            before = time.perf_counter()
            optimizer.step()
            step_seconds.append(time.perf_counter() - before)
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    total_seconds = time.perf_counter() - started
    with torch.no_grad():
        accuracy = (model(job.test.pixels).argmax(dim=1) == job.test.labels).double().mean().item()
    return Result(accuracy, step_seconds, total_seconds, optimizer)


def show(ours: Result, theirs: Result) -> None:
    rows = {
        "test accuracy": lambda result: f"{result.accuracy:.2%}",
        "time in the optimizer": lambda result: f"{sum(result.step_seconds):.2f} s",
        "  first step": lambda result: f"{result.step_seconds[0]:.2f} s",
        f"  other {len(ours.step_seconds) - 1:,} steps": lambda result: f"{sum(result.step_seconds[1:]):.2f} s",
        "total time": lambda result: f"{result.total_seconds:.2f} s",
    }
    print(f"\n{'NAdam from':<24}{'steprule.torch':>16}{'torch.optim':>16}")
    for name, cell in rows.items():
        print(f"{name:<24}{cell(ours):>16}{cell(theirs):>16}")
    print("\nsteprule's first step compiles its kernel, or loads it from the cache that an earlier run left.")
    print(ours.optimizer.explain())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mnist_folder", nargs="?")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    if args.epochs is not None and args.epochs < 1:
        parser.error("--epochs must be 1 or more")
    try:
        job = mnist_job(args.mnist_folder) if args.mnist_folder else digits_job()
    except StudyError as error:
        parser.error(str(error))
    job = job._replace(epochs=args.epochs or job.epochs)
    # A process's first optimizer imports torch's compiler, which is slow. Neither run should pay for that.
    torch.optim.SGD(network(1).parameters())
    show(train(steprule.torch, job), train(torch.optim, job))


if __name__ == "__main__":
    main()
