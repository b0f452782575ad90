"""What version 0.2.0 stored goes on as it did in that version. Keras's files are in keras_front/stored_files.py."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from numpy.testing import assert_allclose
from stored_0_2 import scenes
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import steprule
from steprule import transfer
from steprule.torch.resharding import AsSavedPlanner


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return scenes.unpack(tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def ends(folder):
    return dict(np.load(folder / "ends.npz"))


def assert_goes_on(name, model, optimizer, ends):
    """Compact formats may round a rare value the other way on another processor."""
    start = scenes.flat(optimizer.float32_state_dict(model).values())
    end, right = scenes.torch_steps(model, optimizer, scenes.AFTER), ends[f"torch_{name}"]
    is_compact = optimizer.defaults["state_dtype"] or "stochastic" in name
    allowed = 0.1 if name == "own_slow_lion" else 0.01 if is_compact else 1e-4
    assert np.linalg.norm(end - right) <= allowed * np.linalg.norm(right[: len(start)] - start)


@pytest.mark.parametrize("name", scenes.TORCH)
def test_a_torch_checkpoint_resumes(name, folder, ends):
    saved, (model, optimizer) = torch.load(folder / f"{name}.pt", weights_only=True), scenes.torch_start(name)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_goes_on(name, model, optimizer, ends)


@pytest.mark.parametrize("name", scenes.PICKLED)
def test_a_pickled_optimizer_resumes(name, folder, ends):
    assert_goes_on(name, *pickle.loads((folder / f"{name}.pickle").read_bytes()), ends)


def from_distributed(name, folder, planner):
    model, optimizer = scenes.torch_start(name)
    weights, state = get_state_dict(model, optimizer)
    contents = {"model": weights, "optimizer": state}
    dcp.load(contents, checkpoint_id=folder / f"{name}.dcp", no_dist=True, planner=planner)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return model, optimizer


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", scenes.DISTRIBUTED)
def test_a_distributed_checkpoint_resumes_as_saved(name, folder, ends):
    assert_goes_on(name, *from_distributed(name, folder, AsSavedPlanner()), ends)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["AdamW", "average", "average_in_a_window", "muon", "Adafactor"])
def test_a_distributed_checkpoint_needs_no_planner_where_no_key_is_new(name, folder, ends):
    assert_goes_on(name, *from_distributed(name, folder, None), ends)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("AdamW_compact", "(block_order|rounding_seed)"),
        ("stochastic", "rounding_seed"),
        ("ScheduleFreeAdamW", "training_weight"),
    ],
)
def test_torchs_own_planner_names_the_key_that_is_new(name, key, folder):
    with pytest.raises(dcp.CheckpointException, match=f"Missing key.*{key}"):
        from_distributed(name, folder, None)


def test_sparse_adam_resumes(folder, ends):
    saved, (table, optimizer) = torch.load(folder / "sparse.pt", weights_only=True), scenes.sparse_start()
    table.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_allclose(scenes.sparse_steps(table, optimizer, scenes.AFTER), ends["torch_sparse"], atol=1e-6)


def halfway(name, ends):
    kernel, bias = np.split(ends[f"numpy_{name}_halfway"].copy(), [6])
    return [kernel.reshape(3, 2), bias]


@pytest.mark.parametrize("name", [*scenes.NEW, "Muon"])
def test_a_numpy_checkpoint_resumes(name, folder, ends):
    optimizer = scenes.numpy_optimizer(name, params := halfway(name, ends))
    optimizer.load(folder / f"numpy_{name}.npz")
    assert_allclose(scenes.numpy_steps(optimizer, params, scenes.AFTER), ends[f"numpy_{name}"], atol=1e-6)


@pytest.mark.parametrize("name", scenes.NEW)
def test_an_exported_run_resumes(name, folder, ends):
    optimizer = transfer.to_numpy(transfer.Run.load(folder / f"run_{name}.npz"), params := halfway(name, ends))
    assert_allclose(scenes.numpy_steps(optimizer, params, scenes.AFTER), ends[f"numpy_{name}"], atol=1e-6)


@pytest.mark.parametrize("name", scenes.OPTAX)
def test_optax_state_resumes(name, folder, ends):
    params, state = pickle.loads((folder / f"optax_{name}.pickle").read_bytes())
    assert jax.tree.structure(state) == jax.tree.structure(scenes.optax_optimizer(name).init(params))
    params, _ = scenes.optax_steps(name, params, state, scenes.AFTER)
    assert_allclose(scenes.flat(params), ends[f"optax_{name}"], atol=1e-6)


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_a_study_keeps_its_runs_and_its_answer(name, tmp_path, monkeypatch):
    monkeypatch.chdir(scenes.unpack(tmp_path))
    runs = {path: path.read_bytes() for path in Path(name, "runs").iterdir()}
    saved = json.loads(Path("finished/results.json").read_text())
    study = steprule.compare(**scenes.STUDY, out=name, workers=0, quiet=True)
    assert all(path.read_bytes() == content for path, content in runs.items())
    assert len(study.results["runs"]) == len(saved["runs"]) == 35
    assert study.best == "adam"
    assert study.settings["lr"] == pytest.approx(0.0948, rel=1e-3)
