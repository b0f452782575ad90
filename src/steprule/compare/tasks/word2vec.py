"""The Nadam paper's embedding task, reconstructed: skip-gram with negative sampling.

Updates are dense: every word's moments decay at every step, whether or not the word is in the batch.
"""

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

BATCH = 128
NEGATIVES = 64


class Size(NamedTuple):
    words: int
    dimensions: int
    reports: int


SIZES = {"reduced": Size(2000, 32, reports=8), "full": Size(50_000, 128, reports=20)}


class SkipGram(nn.Module):
    def __init__(self, words: int, dimensions: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.empty(words, dimensions).uniform_(-1, 1))
        self.contexts = nn.Parameter(torch.randn(words, dimensions) / dimensions**0.5)
        self.biases = nn.Parameter(torch.zeros(words))

    def forward(self, pairs: torch.Tensor, negatives: torch.Tensor) -> torch.Tensor:
        """The mean loss of telling each pair's context word from negative samples that the batch shares."""
        centres = self.centres.index_select(0, pairs[:, 0])
        words, parts = torch.cat([pairs[:, 1], negatives]), [len(pairs), len(negatives)]
        true, false = self.contexts.index_select(0, words).split(parts)
        true_biases, false_biases = self.biases.index_select(0, words).split(parts)
        true_scores = (centres * true).sum(dim=1) + true_biases
        false_scores = torch.addmm(false_biases, centres, false.T)
        softplus = nn.functional.softplus
        return (softplus(-true_scores).sum() + softplus(false_scores).sum()) / len(pairs)


def prepare(size: str, folder: datasets.Folder) -> Task:
    data = datasets.word2vec(folder)
    return partial(train, SIZES[size], data._replace(corpus=datasets.keep_frequent(data.corpus, SIZES[size].words)))


def train(size: Size, data: datasets.WordData, trial: Trial) -> None:
    corpus = data.corpus
    torch.manual_seed(trial.seeds.weights)
    model = SkipGram(len(corpus.vocabulary), size.dimensions)
    optimizer = trial.optimizer.torch(model.parameters())
    noise = torch.from_numpy(np.bincount(corpus.train, minlength=len(corpus.vocabulary)) ** 0.75)
    pairs, negatives = _pairs(corpus.train), _negatives(noise, trial.steps, trial.seeds.dropout)
    for step, batch in trial.batches(len(pairs), BATCH):
        optimizer.zero_grad()
        loss = model(torch.from_numpy(pairs[batch]), negatives[step - 1])
        trial.report(step, train_loss=loss)
        loss.backward()
        optimizer.step()
        if trial.due(step, size.reports if trial.final else 1):
            trial.report(step, val_loss=held_out_loss(model, corpus.validation, noise))
    if trial.final:
        trial.report(trial.steps, test_loss=held_out_loss(model, corpus.test, noise), **word_scores(model, data))


@torch.no_grad()
def held_out_loss(model: SkipGram, text: np.ndarray, noise: torch.Tensor) -> torch.Tensor:
    batches = torch.from_numpy(_pairs(text)).split(BATCH)
    # Every run is measured against the same negative samples.
    negatives = _negatives(noise, len(batches), seed=0)
    losses = [model(batch, samples) * len(batch) for batch, samples in zip(batches, negatives, strict=True)]
    return torch.stack(losses).sum() / sum(map(len, batches))


@torch.no_grad()
def word_scores(model: SkipGram, data: datasets.WordData) -> dict[str, float]:
    """Accuracy on the analogies, and rank correlation with people's ratings, over the words in the vocabulary."""
    from scipy.stats import spearmanr

    number = {word: index for index, word in enumerate(data.corpus.vocabulary)}
    vectors = nn.functional.normalize(model.centres, dim=1)
    questions = torch.tensor([[number[word] for word in row] for row in data.analogies if set(row) <= number.keys()])
    right = 0
    for batch in questions.split(1000):
        scores = (vectors[batch[:, 1]] - vectors[batch[:, 0]] + vectors[batch[:, 2]]) @ vectors.T
        right += int((scores.scatter(1, batch[:, :3], -torch.inf).argmax(dim=1) == batch[:, 3]).sum())
    rated = [
        (float(vectors[number[first]] @ vectors[number[second]]), rating)
        for first, second, rating in data.similarities
        if {first, second} <= number.keys()
    ]
    return {"test_analogy_accuracy": right / len(questions), "test_similarity": spearmanr(rated).statistic}


def _pairs(text: np.ndarray) -> np.ndarray:
    """Each word with the one after it, and with the one before it."""
    neighbours = np.lib.stride_tricks.sliding_window_view(text, 2)
    return np.concatenate([neighbours, neighbours[:, ::-1]])


def _negatives(noise: torch.Tensor, batches: int, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.multinomial(noise, batches * NEGATIVES, replacement=True, generator=generator).view(batches, -1)
