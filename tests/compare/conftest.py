import gzip
import hashlib

import numpy as np
import pytest

from steprule.compare import datasets
from steprule.compare.reporting import page


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of a small study's time, and test_report.py covers it."""
    monkeypatch.setattr(page, "render", lambda results: "")


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A folder of tiny stand-ins for the public files, with the checksums changed to match."""
    text = " the king and the queen met a <unk> man \n the <unk> woman saw the <unk> \n"
    files = {
        "ptb/ptb.train.txt": text * 60,
        "ptb/ptb.valid.txt": text * 5,
        "ptb/ptb.test.txt": text * 6,
        "word2vec/wiki.valid.tokens": text.title() * 5,
        "word2vec/wiki.test.tokens": text * 5,
        "word2vec/questions-words.txt": ": family\nMan Woman King Queen\nboy girl king queen\n",
        "word2vec/wordsim353.tsv": "# Word 1\tWord 2\nking\tqueen\t8.5\nman\twoman\t8.3\nking\tsaw\t0.2\n",
    }
    contents = {name: text.encode() for name, text in files.items()}
    for split, count in {"train": 200, "t10k": 50}.items():
        labels = np.arange(count, dtype=np.uint8) % 10
        images = np.zeros((count, 28, 28), np.uint8)
        images[np.arange(count), labels] = 255
        contents[f"mnist/{split}-images-idx3-ubyte.gz"] = gzip.compress(bytes(16) + images.tobytes())
        contents[f"mnist/{split}-labels-idx1-ubyte.gz"] = gzip.compress(bytes(8) + labels.tobytes())
    for name, content in contents.items():
        path = tmp_path / "data" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        monkeypatch.setitem(datasets.FILES, name, (datasets.FILES[name][0], hashlib.sha256(content).hexdigest()))
    return tmp_path / "data"
