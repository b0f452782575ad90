"""Fixtures for the `on_*_ranks.py` files, which every process of a torchrun launch runs in step."""

from datetime import timedelta

import pytest
import torch.distributed as dist


@pytest.fixture(scope="session")
def process_group():
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    yield
    dist.destroy_process_group()


@pytest.fixture
def shared_folder(tmp_path):
    """Rank 0's temporary folder."""
    chosen = [tmp_path]
    dist.broadcast_object_list(chosen)
    return chosen[0]
