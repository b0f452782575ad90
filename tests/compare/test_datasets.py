import gzip
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pooch
import pytest

from steprule.compare import StudyError, datasets


def test_mnist_is_read_from_its_own_folder_or_the_one_above(data):
    for folder in (data, data / "mnist"):
        train, test = datasets.mnist(folder)
        assert (train.images.shape, test.images.shape) == ((200, 28, 28), (50, 28, 28))
        assert train.labels[:12].tolist() == [*range(10), 0, 1]
        assert train.images[3, 3].tolist() == [255] * 28


def test_text_saved_on_windows_gives_the_same_corpus(data):
    clean = datasets.ptb(data)
    assert [clean.vocabulary[word] for word in clean.train[:10]] == [
        "the",
        "king",
        "and",
        "the",
        "queen",
        "met",
        "a",
        "<unk>",
        "man",
        "<eos>",
    ]
    for path in data.glob("ptb/*"):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert datasets.ptb(data).train.tolist() == clean.train.tolist()


def test_rare_words_become_unknown(data):
    corpus = datasets.keep_frequent(datasets.ptb(data), 3)
    assert [corpus.vocabulary[word] for word in corpus.train[:4]] == ["the", "<unk>", "<unk>", "the"]


def test_a_missing_or_damaged_file_is_named(data):
    (data / "ptb" / "ptb.valid.txt").unlink()
    with pytest.raises(StudyError, match=r"ptb\.valid\.txt is missing"):
        datasets.ptb(data)
    (data / "mnist" / "t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(b"other"))
    with pytest.raises(StudyError, match=r"t10k-labels-idx1-ubyte\.gz is damaged"):
        datasets.mnist(data)


def test_downloads_are_checked_and_kept(data, tmp_path, monkeypatch):
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=data)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for name, (_, checksum) in datasets.FILES.items():
            datasets.FILES[name] = f"http://127.0.0.1:{server.server_port}/{name}", checksum
        downloaded = datasets.ptb()
        (data / "mnist" / "train-images-idx3-ubyte.gz").write_bytes(b"cut short")
        with pytest.raises(StudyError, match="Could not download mnist/train-images"):
            datasets.mnist()
        server.shutdown()
    assert datasets.ptb().test.tolist() == downloaded.test.tolist() == datasets.ptb(data).test.tolist()
