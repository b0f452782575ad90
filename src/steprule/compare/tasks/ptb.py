"""The Nadam paper's language model, reconstructed: a two-layer LSTM on the Penn Treebank."""

from functools import partial
from typing import NamedTuple

import numpy as np

from steprule.compare import datasets
from steprule.compare.running.trial import Trial
from steprule.compare.tasks import Task
from steprule.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch import nn

BATCH = 20
UNROLL = 20
CLIP = 5.0
# The full schedule has 13 epochs, and halves the learning rate for each one after the fifth.
EPOCHS, EPOCHS_AT_FULL_RATE = 13, 5

State = tuple[torch.Tensor, torch.Tensor] | None


class Size(NamedTuple):
    words: int
    hidden: int
    reports: int


SIZES = {"reduced": Size(1000, 64, reports=4), "full": Size(10_000, 200, reports=EPOCHS)}


class LanguageModel(nn.Module):
    def __init__(self, words: int, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, hidden)
        self.lstm = nn.LSTM(hidden, hidden, num_layers=2)
        self.output = nn.Linear(hidden, words)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.1, 0.1)

    def forward(self, window: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        """The summed loss of predicting each row of words from those before it, and the state to go on from."""
        outputs, (hidden, cell) = self.lstm(self.embedding(window[:-1]), state)
        loss = nn.functional.cross_entropy(self.output(outputs).flatten(0, 1), window[1:].flatten(), reduction="sum")
        return loss, (hidden.detach(), cell.detach())


def prepare(size: str, folder: datasets.Folder) -> Task:
    return partial(train, SIZES[size], datasets.keep_frequent(datasets.ptb(folder), SIZES[size].words))


def train(size: Size, corpus: datasets.Corpus, trial: Trial) -> None:
    torch.manual_seed(trial.seeds.weights)
    model = LanguageModel(len(corpus.vocabulary), size.hidden)
    optimizer = trial.optimizer.torch(model.parameters(), max_grad_norm=CLIP)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: rate_factor(done, trial.steps))
    # The text is read in order, so the batch seed chooses where it starts.
    text = np.roll(corpus.train, np.random.default_rng(trial.seeds.batches).integers(len(corpus.train)))
    trial.fingerprint(batches=text[:1000])
    windows = _windows(text)[:-1]
    state: State = None
    for step in range(1, trial.steps + 1):
        place = (step - 1) % len(windows)
        optimizer.zero_grad()
        loss, state = model(windows[place], state if place else None)
        trial.report(step, train_loss=loss / (BATCH * UNROLL))
        # Summed over time and averaged over the batch: this sets what the learning rate and the clip mean.
        (loss / BATCH).backward()
        optimizer.step()
        scheduler.step()
        if trial.due(step, size.reports if trial.final else 1):
            trial.report(step, val_perplexity=perplexity(model, corpus.validation))
    if trial.final:
        trial.report(trial.steps, test_perplexity=perplexity(model, corpus.test))


def rate_factor(steps_done: int, steps: int) -> float:
    """The shape of the full schedule, fitted to any number of steps."""
    epoch = steps_done * EPOCHS // steps + 1
    return 0.5 ** max(epoch - EPOCHS_AT_FULL_RATE, 0)


@torch.no_grad()
def perplexity(model: LanguageModel, text: np.ndarray) -> torch.Tensor:
    state: State = None
    total, words = torch.zeros((), dtype=torch.float64), 0
    for window in _windows(text):
        loss, state = model(window, state)
        total += loss
        words += window[1:].numel()
    return (total / words).exp()


def _windows(text: np.ndarray) -> list[torch.Tensor]:
    """The text as BATCH columns, cut into windows that overlap by a word. The last may be short."""
    columns = torch.from_numpy(text[: len(text) // BATCH * BATCH]).view(BATCH, -1).T.contiguous()
    return [columns[start : start + UNROLL + 1] for start in range(0, len(columns) - 1, UNROLL)]
