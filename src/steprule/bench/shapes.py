"""The parameter shapes of some models, small to large."""

import math
from itertools import pairwise

Shapes = list[tuple[int, ...]]


def mlp(*widths: int) -> Shapes:
    return [shape for a, b in pairwise(widths) for shape in ((b, a), (b,))]


def _convolution(inputs: int, outputs: int, size: int) -> Shapes:
    """With its batch normalisation."""
    return [(outputs, inputs, size, size), (outputs,), (outputs,)]


def resnet18() -> Shapes:
    shapes, inputs = _convolution(3, 64, 7), 64
    for width in (64, 64, 128, 128, 256, 256, 512, 512):
        shapes += _convolution(inputs, width, 3) + _convolution(width, width, 3)
        if inputs != width:
            shapes += _convolution(inputs, width, 1)
        inputs = width
    return shapes + mlp(512, 1000)


def mobilenet_v2() -> Shapes:
    shapes, inputs = _convolution(3, 32, 3) + _convolution(1, 32, 3) + _convolution(32, 16, 1), 16
    for width, repeats in ((24, 2), (32, 3), (64, 4), (96, 3), (160, 3), (320, 1)):
        for _ in range(repeats):
            wide = 6 * inputs
            shapes += _convolution(inputs, wide, 1) + _convolution(1, wide, 3) + _convolution(wide, width, 1)
            inputs = width
    return shapes + _convolution(320, 1280, 1) + mlp(1280, 1000)


def transformer(words: int, positions: int, width: int, layers: int) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    layer = norm + mlp(width, 3 * width) + mlp(width, width) + norm + mlp(width, 4 * width, width)
    return [(words, width), (positions, width), *(layer * layers), *norm]


def stepped_by(optimizer: str, shapes: Shapes) -> Shapes:
    """Muon takes only matrices. It gets a convolution's filters as rows, and no vector."""
    if optimizer != "Muon":
        return shapes
    return [(shape[0], math.prod(shape[1:])) for shape in shapes if len(shape) >= 2]


SHAPES: dict[str, Shapes] = {
    "mlp": mlp(784, 128, 64, 10),
    "lora": [(8, 768), (768, 8)] * 96,
    "tiny": [(256,)] * 1000,
    "resnet18": resnet18(),
    "gpt2": transformer(50257, 1024, 768, 12),
    "policy": mlp(17, 64, 64, 6) + mlp(17, 64, 64, 1) + [(6,)],
    "mobilenet": mobilenet_v2(),
    "transformer": transformer(8000, 256, 384, 6),
}
USUAL_SHAPES = ("mlp", "lora", "tiny", "resnet18", "gpt2")
