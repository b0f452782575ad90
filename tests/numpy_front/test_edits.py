"""What NumPy programs do to an optimizer between steps, and the memory that they hand it."""

import json
import mmap
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from omegaconf import OmegaConf

import steprule.numpy as optim


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("rate", [0.25, lambda done: 0.5**done])
def test_an_optimizer_is_rebuilt_from_its_defaults(rate):
    weights = normal(3), normal(3)
    first = optim.NAdam(weights[:1], lr=rate, convention="keras", max_grad_norm=1.0)
    second = type(first)(weights[1:], **first.defaults)
    for step in range(3):
        first.step([normal(3, seed=step)]), second.step([normal(3, seed=step)])
    np.testing.assert_array_equal(*weights)


def test_foreign_values_become_plain_in_a_checkpoint(tmp_path):
    config = OmegaConf.create({"betas": [0.5, 0.75], "notes": {"tags": ["a"]}})
    optimizer = optim.Adam([{"params": {np.str_("w"): normal(3)}, "notes": config.notes}], betas=config.betas)
    optimizer.param_groups[0].update(lr=np.float32(0.5), betas=np.array([0.25, 0.5]), state_dtype=np.float32)
    optimizer.step([normal(3)])
    optimizer.save(tmp_path / "saved")
    optimizer.load(tmp_path / "saved")
    (group,) = json.loads(json.dumps(optimizer.state_dict()["param_groups"]))
    assert (group["lr"], group["betas"], group["notes"]) == (0.5, [0.25, 0.5], {"tags": ["a"]})


def test_a_group_may_have_a_negative_rate_but_no_norm_group():
    weight = np.zeros(1)
    optim.SGD([{"params": [weight], "lr": -2.0}]).step([np.ones(1)])
    assert weight == 2
    with pytest.raises(ValueError, match=r"needs steprule\.torch"):
        optim.SGD([weight], max_grad_norm=1.0, norm_group=object())


@pytest.mark.parametrize("keys", [["exp_avg"], ["exp_avg_sq"], ["exp_avg", "exp_avg_sq"]])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
def test_a_value_under_torchs_key_is_used_at_the_next_step(state_dtype, keys):
    weight = normal(2, 128)
    optimizer = optim.Adam([weight], lr=0.1, state_dtype=state_dtype)
    optimizer.step([normal(2, 128, seed=1)])
    twin = optim.Adam([expected := weight.copy()])
    twin.load_state_dict(optimizer.plain_state_dict())
    for each in (optimizer, twin):
        each.state[0].update({key: np.zeros((2, 128)) for key in keys})
        each.step([normal(2, 128, seed=2)])
    np.testing.assert_allclose(weight, expected, rtol=1e-5, atol=1e-5)


def test_pruning_float16_weights_by_torchs_keys():
    optimizer = optim.SGD([normal(4, dtype=np.float16)], lr=1.0, momentum=0.5)
    optimizer.step([normal(4, seed=1, dtype=np.float16)])
    optimizer.param_groups[0]["params"][0] = pruned = np.zeros(2, np.float16)
    optimizer.state[0]["momentum_buffer"] = np.ones(2)
    optimizer.step([np.zeros(2, np.float16)])
    assert pruned.tolist() == [-0.5, -0.5] and not optimizer.state[0]["weight_remainder"].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_a_step_in_shared_memory_stays_there(dtype):
    optimizer, shared = optim.Adam([normal(3)]), np.frombuffer(mmap.mmap(-1, 8), dtype, 1)
    optimizer.state[0] = {"step": shared}
    optimizer.step([normal(3)])
    shared += 10
    optimizer.step([normal(3)])
    assert shared == 12 and optimizer.state[0]["step"] is shared


def remove_the_first_and_move_the_state(optimizer):
    optimizer.param_groups.pop(0)
    optimizer.state = {0: optimizer.state[1]}


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize(
    "edit",
    [lambda o: o.param_groups.reverse(), lambda o: o.param_groups.pop(0), remove_the_first_and_move_the_state],
    ids=["reverse", "remove", "remove and move state"],
)
def test_state_schedule_and_window_follow_their_group(edit, pickled):
    results = []
    for edits in (True, False):
        groups = [{"params": {"a": np.zeros(2)}}, {"params": {"b": np.zeros(2)}, "lr": schedule}]
        optimizer = optim.SGD(groups, lr=1.0, momentum=0.5, accumulate=2)
        for call in range(8):
            if call == 3 and edits:
                edit(optimizer)
                if pickled:
                    optimizer = pickle.loads(pickle.dumps(optimizer))
            weights = {group["param_names"][0]: group["params"][0] for group in optimizer.param_groups}
            optimizer.step({name: np.full(2, ord(name) + call, float) for name in weights})
        results.append(weights["b"])
    np.testing.assert_array_equal(*results)


def schedule(done):
    return 0.5**done


VIEWS = [np.ravel, lambda x: x[::-1], np.frombuffer, as_strided, lambda x: np.asarray(memoryview(x))]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("weights_are_views", [False, True])
def test_a_gradient_may_share_memory_with_another_weight(view, weights_are_views):
    x, y = np.full(3, 1.0), np.full(3, 2.0)
    weights, gradients = ([view(x), view(y)], [y, x]) if weights_are_views else ([x, y], [view(y), view(x)])
    optim.SGD(weights, lr=0.25).step(gradients)
    assert (x.tolist(), y.tolist()) == ([0.5] * 3, [1.75] * 3)


def test_no_flipped_bit_in_the_directory_of_a_file_changes_what_is_loaded(tmp_path):
    source, path = optim.SGD([normal(2), normal(2)], momentum=0.5), tmp_path / "saved"
    source.step([normal(2), normal(2)])
    source.save(path)
    sound = path.read_bytes()
    for at in range(sound.index(b"PK\x01\x02"), len(sound)):
        for bit in (1, 8, 128):
            path.write_bytes(sound[:at] + bytes([sound[at] ^ bit]) + sound[at + 1 :])
            target = optim.SGD([normal(2), normal(2)])
            try:
                target.load(path)
            except ValueError as error:
                assert "is damaged" in str(error)
            else:
                np.testing.assert_equal(target.state_dict(), source.state_dict())
