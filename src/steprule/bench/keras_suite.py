"""A float32 step beside the stock Keras optimizer, called as `fit` calls it on the backend that KERAS_BACKEND names."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from steprule.bench.arrays import gradients, weights
from steprule.bench.shapes import SHAPES, Shapes
from steprule.bench.timing import OURS, Cell, race
from steprule.extras import needs_extra

with needs_extra("keras"):
    import keras

import steprule.keras


def has_peer(name: str) -> bool:
    return hasattr(keras.optimizers, name.replace("NAdam", "Nadam"))


def cells(optimizers: Sequence[str], shapes: Sequence[str], seconds: float) -> Iterator[Cell]:
    backend = keras.config.backend()
    for shape_set in shapes:
        for name in optimizers:
            name, settings = name.replace("NAdam", "Nadam"), {"momentum": 0.9} if name == "SGD" else {}
            contenders = {
                label: stepping(getattr(module, name)(**settings), SHAPES[shape_set])
                for label, module in ((OURS, steprule.keras), ("keras", keras.optimizers))
            }
            work = f"{name} on {backend}"
            if backend == "jax":
                yield import_module("steprule.bench.jitted").jitted_cell(work, shape_set, contenders, seconds)
            else:
                yield Cell(work, shape_set, race(contenders, seconds))


def stepping(optimizer: Any, shapes: Shapes) -> Any:
    variables = list(map(keras.Variable, weights(shapes)))
    grads = list(map(keras.ops.convert_to_tensor, gradients(shapes)))
    optimizer.build(variables)
    if keras.config.backend() == "torch":
        return import_module("torch").no_grad()(partial(optimizer.apply, grads, variables))
    if keras.config.backend() == "tensorflow":
        return partial(import_module("tensorflow").function(lambda grads: optimizer.apply(grads, variables)), grads)
    carried = tuple([keras.ops.copy(variable) for variable in group] for group in (variables, optimizer.variables))
    return import_module("steprule.bench.jitted").Jitted(
        lambda carried, grads: optimizer.stateless_apply(carried[1], grads, carried[0]), carried, grads
    )
