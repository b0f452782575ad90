import numpy as np
import pytest
from PIL import Image

from steprule import paths
from steprule.cli import main
from steprule.compare import Entrant


@pytest.mark.parametrize("surface", paths.SURFACES.values(), ids=paths.SURFACES)
def test_each_gradient_is_its_surfaces_slope(surface):
    x, y, nudge = 0.3, -0.7, 1e-20
    slopes = surface.height(x + nudge * 1j, y).imag / nudge, surface.height(x, y + nudge * 1j).imag / nudge
    assert surface.gradient(x, y) == pytest.approx(slopes)
    assert all(surface.height(*minimum) == 0 for minimum in surface.minima)


def test_adagrad_stops_early_where_rmsprop_goes_on():
    bowl = paths.SURFACES["bowl"]
    adagrad, rmsprop = (paths.trace(bowl, Entrant(name, name), bowl.steps) for name in ("adagrad", "rmsprop"))
    assert np.linalg.norm(adagrad[-1]) > 4
    assert np.linalg.norm(rmsprop[-1]) < 0.2


def test_a_picture_shows_a_diverged_path_too(tmp_path, capsys):
    out = tmp_path / "paths.png"
    assert (
        main(["paths", "--optimizers", " SGD , rmsprop:Keras", "--lr", "0.5", "--steps", "50", "--out", str(out)]) == 0
    )
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert (rows[1][0], rows[1][-1], rows[2][0]) == ("sgd", "diverged", "rmsprop:keras")
    assert Image.open(out).format == "PNG"


def test_a_gif_is_animated(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "FRAMES", 4)
    assert main(["paths", "--surfaces", "Bowl", "--optimizers", "sgd", "--out", str(tmp_path / "paths.gif")]) == 0
    assert Image.open(tmp_path / "paths.gif").n_frames == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--surfaces hill", "Unknown surface 'hill'"),
        ("--optimizers adma", "Unknown optimizer 'adma'"),
        ("--steps 1000000", "from 1 to 100,000"),
        ("--lr nan", "above zero"),
        ("--out paths.mp4", "Choose from .png"),
        ("--out absent/paths.png", "no folder absent"),
    ],
)
def test_bad_options_are_named(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert main(["paths", *words.split()]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("steps", [10, 180])
def test_a_path_that_is_still_finite_is_called_diverged_too(tmp_path, capsys, steps):
    words = f"paths --surfaces bowl --optimizers sgd --lr 4 --steps {steps} --out {tmp_path / 'paths.png'}"
    assert main(words.split()) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["sgd", "diverged"]
