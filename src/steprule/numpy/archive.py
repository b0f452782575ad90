"""A checkpoint as one .npz file, without pickle: the arrays, and the groups as JSON."""

import json
import os
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from steprule.numpy.host import BFLOAT16_BITS

# Where a zip file keeps its number of entries, from its end, and the most that this field can say.
_COUNT_OFFSET, _LARGEST_COUNT = -12, 0xFFFF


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
    with open(path, "rb") as file:
        try:
            return _read_open(file)
        # Which of these zipfile raises depends on the field that is damaged.
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, OSError, RuntimeError) as error:
            raise ValueError(f"{path} is damaged, or is not a steprule.numpy checkpoint: {error}") from error


def _read_open(file: BinaryIO) -> dict[str, Any]:
    # NumPy checks an entry's checksum only if the entry's header makes it read to the end.
    with zipfile.ZipFile(file) as entries:
        if entry := entries.testzip():
            raise ValueError(f"the entry {entry} fails its checksum")
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        # zipfile reads a damaged directory as a shorter one, without comparing it with the count that ends the file.
        file.seek(_COUNT_OFFSET, os.SEEK_END)
        if int.from_bytes(file.read(2), "little") != min(len(set(archive)), _LARGEST_COUNT):
            raise ValueError("its directory is incomplete")
        state: dict[int, dict[str, Any]] = {}
        for name in archive.keys() - {"param_groups"}:
            position, key = name.split("/", 1)
            state.setdefault(int(position), {})[key] = archive[name]
        return {"state": state, "param_groups": json.loads(archive["param_groups"].item())}
