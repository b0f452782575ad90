"""The runs behind files.tar.xz, which steprule 0.2.0 wrote halfway through each. Never rewrite that archive.

`python tests/stored_0_2/scenes.py FOLDER` writes the same files in the present formats. The archive also has a
finished and an unfinished study of the task in bowl.py, with the options in STUDY.
"""

import pickle
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from own_rules import ADABELIEF, LION
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import steprule
import steprule.torch as optim

BEFORE, AFTER = range(5), range(5, 10)
NEW = ("RAdam", "Adadelta", "ASGD", "Rprop", "Adafactor", "Lamb", "Lion", "Ftrl", "ScheduleFreeAdamW")
OPTAX = ("radam", "adadelta", "asgd", "rprop", "adafactor", "lamb", "lion", "ftrl", "schedule_free_adamw", "muon")
STUDY = {"task": "bowl.py:task", "optimizers": "adam,lion", "steps": 20, "trials": 4, "seeds": 3, "margin": 0.05}


def unpack(folder):
    with tarfile.open(Path(__file__).with_name("files.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def values(shape, seed):
    """Eighths, which every float dtype holds."""
    return (np.random.default_rng(seed).integers(-12, 17, shape) / 8).astype("float32")


def flat(arrays):
    return np.concatenate([np.asarray(array, "float32").ravel() for array in arrays])


def network(dtype, memory_format=torch.contiguous_format):
    """With a wide, a tall and a square matrix, and a kernel. The last layer is the output."""
    layers = [nn.Embedding(5, 4), nn.Linear(128, 3), nn.Linear(3, 6), nn.Linear(4, 4), nn.Conv2d(32, 2, 2)]
    model = nn.Sequential(*layers, nn.Linear(6, 2))
    for at, param in enumerate(model.parameters()):
        param.data = torch.from_numpy(values(param.shape, at) / 8)
    return model.to(dtype, memory_format=memory_format)


def _whole(cls, **settings):
    return lambda model: cls(model.parameters(), **settings)


def _muon(**settings):
    # bfloat16 products differ from one processor to the next.
    return lambda model: optim.Muon(optim.muon_groups(model, lr=3e-3), lr=0.02, allows_bfloat16=False, **settings)


def _mixed(model):
    rules = ("lion", "schedulefreeadamw", "adafactor", "sgd", "lamb", "adamw")
    return optim.AdamW([{"params": layer.parameters(), "rule": rule} for layer, rule in zip(model, rules, strict=True)])


HALF, COMPACT = (torch.bfloat16,), {"state_dtype": "int8"}
# By name: how to make the optimizer, and the arguments of `network`.
TORCH = {
    **{name: (_whole(getattr(optim, name)), (torch.float32,)) for name in (*NEW, "AdamW")},
    **{f"{name}_compact": (_whole(getattr(optim, name), **COMPACT), HALF) for name in (*NEW, "AdamW")},
    "channels_last": (_whole(optim.AdamW, **COMPACT), (torch.float32, torch.channels_last)),
    "average": (_whole(optim.AdamW, ema_decay=0.8), HALF),
    "average_in_a_window": (_whole(optim.SGD, momentum=0.9, ema_decay=0.8, accumulate=2), (torch.float32,)),
    "stochastic": (_whole(optim.AdamW, weight_rounding="stochastic"), HALF),
    "stochastic_compact": (_whole(optim.NAdam, weight_rounding="stochastic", **COMPACT), HALF),
    "eval_mode": (_whole(optim.ScheduleFreeAdamW), (torch.float32,)),
    "muon": (_muon(), (torch.float32,)),
    "muon_compact": (_muon(ema_decay=0.9, max_grad_norm=5.0, **COMPACT), HALF),
    "mixed_rules": (_mixed, (torch.float32,)),
    "own_lion": (_whole(optim.from_rule(LION), **COMPACT), (torch.float32,)),
    "own_slow_lion": (_whole(optim.from_rule(LION), betas=(0.9, 0.9999), **COMPACT), (torch.float32,)),
    "own_adabelief": (_whole(optim.from_rule(ADABELIEF), **COMPACT), (torch.float32,)),
}
DISTRIBUTED = (
    "AdamW", "AdamW_compact", "channels_last", "average", "average_in_a_window", "stochastic", "ScheduleFreeAdamW",
    "muon", "Adafactor",
)  # fmt: skip
PICKLED = ("muon_compact", "stochastic", "eval_mode", "own_adabelief")


def torch_start(name):
    make, arguments = TORCH[name]
    model = network(*arguments)
    return model, make(model)


def torch_steps(model, optimizer, steps):
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in steps:
        for at, param in enumerate(model.parameters()):
            param.grad = torch.from_numpy(values(param.shape, (step, at))).to(param.dtype)
        optimizer.step()
    optimizer.zero_grad()
    ends = list(optimizer.float32_state_dict(model).values())
    ends += [state["weight_average"] for state in optimizer.state.values() if "weight_average" in state]
    return flat(ends)


def sparse_start():
    table = nn.Embedding.from_pretrained(torch.from_numpy(values((6, 4), 0)), freeze=False, sparse=True)
    return table, optim.SparseAdam(table.parameters(), lr=0.1)


def sparse_steps(table, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        table(torch.tensor([step % 6, 1])).square().sum().backward()
        optimizer.step()
    return flat([table.weight.detach()])


def arrays_start():
    return [values((3, 2), 0), values((2,), 1)]


def arrays_gradients(step):
    return [values((3, 2), (step, 0)), values((2,), (step, 1))]


def numpy_optimizer(name, params):
    if name == "Muon":
        return steprule.numpy.Muon(steprule.numpy.muon_groups(params), ema_decay=0.8)
    return getattr(steprule.numpy, name)(params)


def numpy_steps(optimizer, params, steps):
    for step in steps:
        optimizer.step(arrays_gradients(step))
    return flat(params)


def optax_optimizer(name):
    return getattr(steprule.optax, name)(0.01)


def optax_steps(name, params, state, steps):
    import optax

    for step in steps:
        updates, state = optax_optimizer(name).update(arrays_gradients(step), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def keras_model(name):
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    model.set_weights(arrays_start())
    model.compile(getattr(steprule.keras, name)(0.01), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def keras_steps(model, steps):
    import keras

    for step in steps:
        model.optimizer.apply(list(map(keras.ops.convert_to_tensor, arrays_gradients(step))), model.trainable_variables)
    return flat(model.get_weights())


def _write_torch(folder, ends):
    for name in TORCH:
        model, optimizer = torch_start(name)
        torch_steps(model, optimizer, BEFORE)
        if name == "eval_mode":
            optimizer.eval()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{name}.pt")
        if name in PICKLED:
            (folder / f"{name}.pickle").write_bytes(pickle.dumps((model, optimizer)))
        if name in DISTRIBUTED:
            contents = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(contents, checkpoint_id=folder / f"{name}.dcp", no_dist=True)
        ends[f"torch_{name}"] = torch_steps(model, optimizer, AFTER)
    table, optimizer = sparse_start()
    sparse_steps(table, optimizer, BEFORE)
    torch.save({"model": table.state_dict(), "optimizer": optimizer.state_dict()}, folder / "sparse.pt")
    ends["torch_sparse"] = sparse_steps(table, optimizer, AFTER)


def write(folder):
    import jax

    ends = {}
    _write_torch(folder, ends)
    for name in (*NEW, "Muon"):
        params = arrays_start()
        optimizer = numpy_optimizer(name, params)
        ends[f"numpy_{name}_halfway"] = numpy_steps(optimizer, params, BEFORE)
        optimizer.save(folder / f"numpy_{name}.npz")
        if name != "Muon":
            steprule.transfer.from_numpy(optimizer).save(folder / f"run_{name}.npz")
        ends[f"numpy_{name}"] = numpy_steps(optimizer, params, AFTER)

        model = keras_model(name)
        keras_steps(model, BEFORE)
        model.save(folder / f"{name}.keras")
        ends[f"keras_{name}"] = keras_steps(model, AFTER)
    for name in OPTAX:
        halfway = optax_steps(name, arrays_start(), optax_optimizer(name).init(arrays_start()), BEFORE)
        (folder / f"optax_{name}.pickle").write_bytes(pickle.dumps(jax.device_get(halfway)))
        ends[f"optax_{name}"] = flat(optax_steps(name, *halfway, AFTER)[0])
    np.savez(folder / "ends.npz", **ends)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
