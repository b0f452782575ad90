"""The probe tells arrays apart by a hash, which must not collide on layouts that real arrays have."""

from itertools import product

import numpy as np
import pytest
import torch

import steprule.numpy.probe
import steprule.torch as optim
import steprule.torch.probe


def small_layouts():
    """Each shape with each choice of strides that matters to it."""
    for ndim in range(4):
        for shape in product(range(1, 6), repeat=ndim):
            for strides in product(*(range(1, 7) if extent > 1 else [1] for extent in shape)):
                yield shape, strides


@pytest.mark.parametrize(
    ("module", "view"),
    [
        (steprule.torch.probe, torch.zeros(100).as_strided),
        (steprule.numpy.probe, lambda shape, strides: np.ndarray(shape, np.int8, bytearray(100), strides=strides)),
    ],
    ids=["torch", "numpy"],
)
def test_small_layouts_all_differ(module, view):
    arrays = [view(*layout) for layout in small_layouts()]
    layouts = module.native_probe().layouts(arrays)
    assert len(np.unique(layouts)) == len(layouts)


def test_a_vector_that_becomes_a_row_is_noticed():
    weight = torch.ones(47)
    optimizer, weight.grad = optim.Adafactor([weight]), torch.ones(47)
    optimizer.step()
    weight.data = weight.data[None]
    weight.grad = torch.ones(1, 47)
    with pytest.raises(ValueError, match=r"has shape \(47,\), not \(1, 47\)"):
        optimizer.step()
