import json
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from own_rules import ADABELIEF, LION
from recurrences import rough_gradients

import steprule
from steprule import transfer
from steprule.numpy import archive

# Keras's conversion of torch tensors to NumPy raises it.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

SHAPES = {"a": (2, 3), "b": (3,)}
GRADS = [[row[:6].reshape(2, 3), row[6:]] for row in rough_gradients(60, 9).astype(np.float32)]
START = [np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape) for shape in SHAPES.values()]


class InNumpy:
    """Each of these holds weights and an optimizer in one framework. It starts from `make`, or continues `run`."""

    def __init__(self, weights, make=None, run=None, **moving):
        self.params = dict(zip(SHAPES, map(self.wrap, weights), strict=True))
        self.optimizer = self.make(make) if make else self.resume(run, **moving)

    wrap = staticmethod(np.array)

    def make(self, make):
        return make(self.params)

    def resume(self, run, **moving):
        return transfer.to_numpy(run, self.params, **moving)

    def step(self, grads):
        self.optimizer.step(grads)

    def export(self):
        return transfer.from_numpy(self.optimizer)

    def train(self, grads):
        for each in grads:
            self.step(each)
        return [np.array(param.detach() if torch.is_tensor(param) else param) for param in self.params.values()]


class InTorch(InNumpy):
    wrap = staticmethod(torch.tensor)

    def make(self, make):
        return make(list(self.params.items()))

    def resume(self, run, **moving):
        return transfer.to_torch(run, self.params, **moving)

    def step(self, grads):
        for param, grad in zip(self.params.values(), grads, strict=True):
            param.grad = torch.tensor(grad)
        self.optimizer.step()

    def export(self):
        return transfer.from_torch(self.optimizer)


class InKeras(InNumpy):
    wrap = staticmethod(lambda weight: keras.Variable(weight.copy()))

    def make(self, make):
        return make(list(self.params.values()))

    def resume(self, run, **moving):
        return transfer.to_keras(run, self.params.values(), **moving)

    def step(self, grads):
        self.optimizer.apply(list(map(keras.ops.convert_to_tensor, grads)), list(self.params.values()))

    def export(self):
        return transfer.from_keras(self.optimizer)


class InOptax(InNumpy):
    wrap = staticmethod(jnp.array)

    def make(self, make):
        return self.keep(transformation := make(self.params), transformation.init(self.params))

    def resume(self, run, **moving):
        return self.keep(*transfer.to_optax(run, self.params, **moving))

    def keep(self, transformation, state):
        self.state, self.update = state, jax.jit(transformation.update)
        return transformation

    def step(self, grads):
        updates, self.state = self.update(dict(zip(SHAPES, grads, strict=True)), self.state, self.params)
        self.params = optax.apply_updates(self.params, updates)

    def export(self, described=None):
        return transfer.from_optax(described or self.optimizer, self.state, self.params)


def assert_all_close(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_allclose(*pair, atol=1e-5)


def assert_continues(first, route, described=(), **moving):
    """The run passes along `route`, and must end where it does if it stays in `first`."""
    length = len(GRADS) // (len(route) + 1)
    weights, run = first.train(GRADS[:length]), first.export(*described)
    for at, host in enumerate(route, 1):
        place = host(weights, run=run, **moving)
        weights, run = place.train(GRADS[at * length : (at + 1) * length]), place.export()
    assert_all_close(weights, first.train(GRADS[length:]))


def test_stock_keras_nadam_continues_in_torch_and_then_in_optax():
    assert_continues(InKeras(START, lambda _: keras.optimizers.Nadam(0.01)), [InTorch, InOptax])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("Adagrad", {"lr_decay": 0.1, "maximize": True}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
        ("AdamW", {"amsgrad": True}),
        ("NAdam", {}),
        ("RAdam", {}),
        ("Adadelta", {}),
        ("ASGD", {"t0": 3, "lambd": 0.1}),
        ("Rprop", {}),
        ("Adafactor", {}),
    ],
)
def test_stock_torch_continues_everywhere(name, settings):
    first = InTorch(START, lambda params: getattr(torch.optim, name)(params, 0.01, **settings))
    assert_continues(first, [InKeras, InOptax, InNumpy, InTorch])


@pytest.mark.parametrize("name", ["Adadelta", "Adafactor", "Lion", "Ftrl"])
def test_stock_keras_continues_in_torch(name):
    assert_continues(InKeras(START, lambda _: getattr(keras.optimizers, name)(0.01)), [InTorch, InKeras])


@pytest.fixture
def only_matrices(monkeypatch):
    monkeypatch.setitem(globals(), "GRADS", [[a, b.reshape(3, 1)] for a, b in GRADS])
    return [START[0], START[1].reshape(3, 1)]


@pytest.mark.parametrize(
    ("host", "make", "described"),
    [
        (InNumpy, lambda params: steprule.numpy.Muon(params, 0.01, allows_bfloat16=False), None),
        (InKeras, lambda _: keras.optimizers.Muon(0.01, muon_a=3.0, epsilon=0.1), None),
        (InKeras, lambda _: keras.optimizers.Muon(0.01, rms_rate=None), None),
        (InOptax, lambda _: optax.chain(optax.contrib.muon(0.01)), steprule.optax.muon(0.01)),
        (InOptax, lambda _: steprule.optax.muon(0.01, consistent_rms=0.3), None),
    ],
)
def test_muon_continues_everywhere(only_matrices, host, make, described):
    assert_continues(host(only_matrices, make), [InTorch, InKeras, InOptax, InNumpy], [described] if described else ())


def test_stock_torch_muon_continues_transposed_from_a_file(only_matrices, tmp_path):
    source = InTorch(only_matrices, lambda params: torch.optim.Muon(params, 0.01))
    turned = [weight.T for weight in source.train(GRADS[:5])]
    source.export().save(tmp_path / "run.npz")
    run = transfer.Run.load(tmp_path / "run.npz")
    target = InKeras(turned, run=run, convert=lambda _, array: array.T)
    for actual, expected in zip(
        target.train([[a.T, b.T] for a, b in GRADS[5:9]]), source.train(GRADS[5:9]), strict=True
    ):
        assert_allclose(actual.T, expected, atol=2e-3)
    with pytest.raises(ValueError, match="swap but not mix"):
        InNumpy(turned, run=run, convert=lambda _, array: array.reshape(array.shape[::-1]))


@pytest.mark.parametrize(
    "export",
    [
        lambda: half_a_window(InKeras, lambda _: keras.optimizers.Muon()).export(),
        lambda: half_a_window(InKeras, lambda _: steprule.keras.Muon()).export(),
        lambda: half_a_window(InOptax, lambda _: optax.contrib.muon(0.1)).export(steprule.optax.muon(0.1)),
        lambda: half_a_window(InOptax, lambda _: steprule.optax.muon(0.1)).export(),
    ],
)
def test_muon_beside_adamw_is_no_single_run(export):
    with pytest.raises(ValueError, match="several rules"):
        export()


def test_schedule_free_continues_everywhere():
    first = InKeras(START, lambda _: steprule.keras.ScheduleFreeAdamW(0.01, warmup_steps=20, convention="torch"))
    assert_continues(first, [InTorch, InOptax, InKeras])


def test_stock_optax_rprop_hands_over_its_step_sizes():
    first = InOptax(START, lambda _: optax.rprop(0.01))
    first.train(GRADS[:5])
    state = first.export(steprule.optax.rprop(0.01)).parameters[0].state
    assert_array_equal(state["step_size"], first.state[0].step_sizes["a"])


def test_stock_optax_schedule_free_continues_in_torch():
    first = InOptax(START, lambda _: optax.contrib.schedule_free_adamw(0.01, 30))
    assert_continues(first, [InTorch], [steprule.optax.schedule_free_adamw(0.01, 30)])


@pytest.mark.parametrize("shape", [(3, 3), (4, 1), (2, 3, 4)], ids=str)
def test_a_transpose_swaps_adafactors_rows_and_columns(shape):
    weight, *grads = np.random.default_rng(0).normal(size=(3, *shape))
    source = steprule.numpy.Adafactor([weight])
    source.step([grads[0]])
    turned = weight.mT.copy()
    target = transfer.to_numpy(transfer.from_numpy(source), [turned], convert=lambda _, array: array.mT)
    source.step([grads[1]]), target.step([grads[1].mT])
    assert_allclose(turned.mT, weight, rtol=1e-12)
    if len(shape) == 3:
        with pytest.raises(ValueError, match="last two axes"):
            transfer.to_numpy(transfer.from_numpy(source), [weight.T.copy()], convert=lambda _, array: array.T)


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_a_users_lion_is_not_taken_for_the_built_in_one(tmp_path, version):
    path = tmp_path / "run.npz"
    transfer.from_numpy(steprule.numpy.Lion([np.ones(2)])).save(path)
    assert transfer.Run.load(path).rule is steprule.RULES["lion"]
    transfer.from_numpy(steprule.numpy.from_rule(LION)([np.ones(2)])).save(path)
    if version == 1:
        saved = archive.read(path)
        del saved["param_groups"]["built_in"]
        saved["param_groups"]["run_format_version"] = 1
        archive.write(path, saved)
    with pytest.raises(ValueError, match="pass that rule"):
        transfer.Run.load(path)
    assert transfer.Run.load(path, LION).rule is LION


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("radam", {"b2": 0.9}),
        ("adadelta", {}),
        ("lion", {}),
        ("sgd", {"momentum": 0.9}),
        ("adagrad", {}),
        ("rmsprop", {"momentum": 0.5, "centered": True, "nesterov": True, "eps_in_sqrt": False}),
        ("amsgrad", {}),
        ("adamaxw", {"weight_decay": 0.5, "mask": {"a": False, "b": True}}),
    ],
)
def test_stock_optax_continues_everywhere(name, settings):
    first = InOptax(START, lambda _: optax.chain(optax.identity(), getattr(optax, name)(0.01, **settings)))
    assert_continues(first, [InNumpy, InTorch, InKeras, InOptax], [getattr(steprule.optax, name)(0.01, **settings)])


@pytest.mark.parametrize("clipping", [{"global_clipnorm": 0.5}, {"clipvalue": 0.1}])
def test_kerass_clipping_accumulation_and_exclusions_travel(clipping):
    def make(variables):
        optimizer = keras.optimizers.AdamW(0.01, 0.5, gradient_accumulation_steps=2, **clipping)
        optimizer.exclude_from_weight_decay(variables[:1])
        return optimizer

    assert_continues(InKeras(START, make), [InTorch, InKeras])


def test_the_optimizer_inside_kerass_loss_scaling_travels():
    first = InKeras(START, lambda _: keras.optimizers.LossScaleOptimizer(keras.optimizers.Nadam(0.01), 1.0))
    with pytest.warns(UserWarning, match="loss scale"):
        assert_continues(first, [InNumpy])


def test_a_schedule_given_again_goes_on_from_the_same_count():
    def schedule(count):
        return 0.1 / (1 + count)

    first = InNumpy(START, lambda params: steprule.numpy.SGD(params, schedule, 0.9))
    assert_continues(first, [InOptax, InNumpy], lr=schedule)


@pytest.mark.parametrize(("rule", "stock"), [(LION, optax.lion), (ADABELIEF, optax.adabelief)])
@pytest.mark.parametrize("host", [InNumpy, InTorch, InKeras, InOptax])
def test_rules_of_your_own_match_optaxs_in_every_front_end(rule, stock, host):
    front_end = host.__name__.removeprefix("In").lower()
    constructor = getattr(steprule, front_end).from_rule(rule)

    def make(params):
        return constructor(*([params] if front_end in ("numpy", "torch") else []), lr=0.01)

    assert_all_close(host(START, make).train(GRADS), InOptax(START, lambda _: stock(0.01)).train(GRADS))


def adam_run(**settings):
    place = InNumpy(START, lambda params: steprule.numpy.NAdam(params, **settings))
    place.train(GRADS[:2])
    return place.export()


def test_parameters_match_by_name_through_a_change_of_layout():
    run, params = adam_run(), {"bias": torch.zeros(3), "weight": torch.zeros(3, 2)}
    optimizer = transfer.to_torch(run, params, match={"weight": "a", "bias": "b"}, convert=lambda name, array: array.T)
    assert_array_equal(optimizer.state[params["weight"]]["exp_avg"], run.parameters[0].state["exp_avg"].T)
    assert optimizer.param_groups[0]["param_names"] == ["bias", "weight"]


def test_groups_keep_their_own_settings_and_conventions():
    def make(params):
        return steprule.torch.RMSprop(
            [{"params": params[:1], "eps_at": "inside"}, {"params": params[1:], "convention": "keras"}]
        )

    assert_continues(InTorch(START, make), [InNumpy, InTorch])


def test_compact_and_16_bit_state_leave_as_float32():
    weight = torch.ones(64, 256, dtype=torch.bfloat16)
    weight.grad = torch.ones_like(weight)
    for optimizer in (steprule.torch.Adam([weight], state_dtype="int8"), torch.optim.Adam([weight])):
        optimizer.step()
        state = transfer.from_torch(optimizer).parameters[0].state
        assert {key: array.dtype for key, array in state.items()} == {"exp_avg": "float32", "exp_avg_sq": "float32"}
        assert_allclose(state["exp_avg"], 0.1, rtol=0.1)


def test_a_file_holds_the_whole_run_and_its_version(tmp_path):
    run, path = adam_run(convention="keras", max_grad_norm=1.0), tmp_path / "run.npz"
    run.save(path)
    np.testing.assert_equal(
        [vars(each) for each in transfer.Run.load(path).parameters], [vars(each) for each in run.parameters]
    )
    with pytest.raises(ValueError, match="is a run of NAdam"):
        transfer.Run.load(path, LION)
    np.savez(path, param_groups=json.dumps({"run_format_version": 3}))
    with pytest.raises(ValueError, match="upgrade steprule"):
        transfer.Run.load(path)


def late_starter():
    place = InNumpy(START, steprule.numpy.Adam)
    place.train([[GRADS[0][0], None], GRADS[1]])
    return place.export()


def half_a_window(host, make):
    place = host(START, make)
    place.train(GRADS[:1])
    return place


A, B = START


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: transfer.to_numpy(adam_run(), [A]), "parameter 'b' has no match"),
        (lambda: transfer.to_numpy(adam_run(), {"w": A.T, "b": B}), r"'w' \('a' in the run\): it has shape \(3, 2\)"),
        (lambda: transfer.to_numpy(adam_run(), {"w": A, "b": B}, match="name"), "'w' has no match"),
        (lambda: transfer.to_numpy(adam_run(), {"b": B}, match="name"), "'a' of the run has no match"),
        (lambda: transfer.to_numpy(adam_run(), {"a": A, "b": B}, match=lambda _: "a"), "'a' occurs twice"),
        (lambda: transfer.to_numpy(adam_run(), {"b": A, "a": B}), "same names in another order"),
        (lambda: transfer.to_optax(late_starter(), START), "parameter '1' has step=1"),
        (lambda: transfer.to_optax(adam_run(max_grad_norm=1.0), START), "clip_by_global_norm"),
        (lambda: transfer.from_keras(keras.optimizers.Adam()), "no state yet"),
        (lambda: transfer.from_optax(steprule.optax.adam(0.1), optax.amsgrad(0.1).init(START), START), "nu_max"),
        (
            lambda: transfer.from_optax(steprule.optax.adam(convention="keras"), optax.adam(0.1).init(A), A),
            "convention",
        ),
        (
            lambda: half_a_window(InKeras, lambda _: steprule.keras.SGD(gradient_accumulation_steps=2)).export(),
            "window",
        ),
        (
            lambda: half_a_window(InOptax, lambda _: optax.MultiSteps(optax.sgd(0.1), 2)).export(
                steprule.optax.sgd(0.1)
            ),
            "window",
        ),
    ],
)
def test_a_mismatch_names_its_cause(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_an_optimizer_without_a_rule_is_refused():
    with pytest.raises(TypeError, match="LBFGS"):
        transfer.from_torch(torch.optim.LBFGS([torch.ones(1)]))
    with pytest.raises(TypeError, match="Optimizer"):
        transfer.from_keras(keras.optimizers.Optimizer(0.1))


def test_what_stays_behind_is_reported():
    with pytest.warns(UserWarning, match="clipnorm"):
        half_a_window(InKeras, lambda _: keras.optimizers.SGD(clipnorm=1.0)).export()


def scheduled_in_torch(params):
    optimizer = torch.optim.Adam(params)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return optimizer


@pytest.mark.parametrize(
    ("host", "make"),
    [
        (InNumpy, lambda params: steprule.numpy.Adam(params, lambda count: 0.1)),
        (InTorch, scheduled_in_torch),
        (InKeras, lambda _: keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9))),
        (InOptax, lambda _: steprule.optax.adam(optax.linear_schedule(0.1, 0, 9))),
    ],
)
def test_a_schedule_is_never_dropped_without_a_word(host, make, tmp_path):
    half_a_window(host, make).export().save(tmp_path / "run.npz")
    run = transfer.Run.load(tmp_path / "run.npz")
    with pytest.raises(ValueError, match="lr followed a schedule"):
        InNumpy(START, run=run)
    with pytest.warns(UserWarning, match="lr followed a schedule"):
        InTorch(START, run=run)
    assert InNumpy(START, run=run, lr=0.5).optimizer.param_groups[0]["lr"] == 0.5


def test_a_schedule_needs_the_count_that_sgd_does_not_keep():
    in_torch = half_a_window(InTorch, lambda params: torch.optim.SGD(params, 0.1, 0.9))
    in_optax = half_a_window(InOptax, lambda _: steprule.optax.sgd(0.1, 0.9))
    for read in (
        partial(transfer.from_torch, in_torch.optimizer),
        partial(transfer.from_optax, in_optax.optimizer, in_optax.state, in_optax.params),
    ):
        with pytest.raises(ValueError, match="updates="):
            InOptax(START, run=read(), lr=optax.linear_schedule(0.1, 0, 9))
        assert InOptax(START, run=read(updates=7), lr=optax.linear_schedule(0.1, 0, 9)).state.count == 7


def test_a_subclass_leaves_its_own_state_behind_with_a_warning():
    class Extended(keras.optimizers.Adam):
        def build(self, variables):
            super().build(variables)
            self.more = self.add_optimizer_variables(variables, ["first", "second"])

    with pytest.warns(UserWarning, match="what Extended adds"):
        assert_continues(InKeras(START, lambda _: Extended(beta_1=keras.Variable(0.75))), [InNumpy])


def test_a_run_with_a_negative_rate_continues():
    assert_continues(InOptax(START, lambda _: steprule.optax.adam(-0.01)), [InKeras, InOptax])
