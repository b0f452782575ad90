"""A checkpoint as one .npz file, without pickle: the arrays, and the groups as JSON."""

import json
import os
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from steprule.numpy.host import BFLOAT16_BITS


def write(path: str | os.PathLike[str], checkpoint: dict[str, Any]) -> None:
    arrays = {"param_groups": np.array(json.dumps(checkpoint["param_groups"], default=lambda number: number.item()))}
    for position, state in checkpoint["state"].items():
        for key, value in state.items():
            array = np.asarray(value)
            arrays[f"{position}/{key}"] = array.view(BFLOAT16_BITS) if array.dtype.name == "bfloat16" else array
    # A failed save must not destroy the checkpoint that it replaces.
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        np.savez(partial := Path(folder, "checkpoint.npz"), allow_pickle=False, **arrays)
        partial.replace(path)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            state: dict[int, dict[str, Any]] = {}
            for name in archive.keys() - {"param_groups"}:
                position, key = name.split("/", 1)
                state.setdefault(int(position), {})[key] = archive[name]
            return {"state": state, "param_groups": json.loads(archive["param_groups"].item())}
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or is not a steprule.numpy checkpoint: {error}") from error
