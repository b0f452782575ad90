"""What the three trainer examples share: a tiny GPT-2 built from a config, text for it, and their arguments."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

WORDS, LENGTH, BATCH, STEPS, SAVE_EVERY = 64, 16, 8, 20, 10


def make_model() -> GPT2LMHeadModel:
    torch.manual_seed(0)
    sizes = {"vocab_size": WORDS, "n_positions": LENGTH, "n_embd": 32, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))


def make_text() -> list[dict[str, torch.Tensor]]:
    """Each line counts upwards from a word of its own. There are enough for SAVE_EVERY steps an epoch."""
    lines = (torch.arange(BATCH * SAVE_EVERY)[:, None] * 7 + torch.arange(LENGTH)) % WORDS
    return [{"input_ids": line, "labels": line} for line in lines]


def parse_arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where checkpoints go")
    parser.add_argument("--resume", type=Path, help="a checkpoint to go on from")
    return parser.parse_args()
