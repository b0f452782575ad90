"""The built-in tasks, the README's example, and a task in each framework."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from compare.toy_tasks import study

from steprule.cli import main
from steprule.compare import Entrant
from steprule.compare.tasks import digits

pytestmark = pytest.mark.usefixtures("no_charts")
EXAMPLE = Path(__file__).parents[2] / "examples" / "compare_my_model.py"
ONE_SETTING = {"trials": 1, "seeds": 2}


def fixed_rate(name, optimizer, lr=0.01, convention="optax"):
    # optax has no default rate, which spares the test the runs at default settings.
    return Entrant(name, optimizer, space={"lr": (lr, lr * 1.00001)}, convention=convention)


def tuned_metrics(result):
    return {entrant["name"]: entrant["metrics"] for entrant in result.results["entrants"]}


def test_digits_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    weights, direction = ([rng.normal(size=shape) for shape in [(6, 5), 5, (5, 10), 10]] for _ in range(2))
    batch = rng.normal(size=(7, 6)), rng.integers(10, size=7)
    ahead, behind = (
        digits.evaluate([w + step * d for w, d in zip(weights, direction, strict=True)], *batch)["loss"]
        for step in (1e-6, -1e-6)
    )
    slope = sum(map(np.vdot, digits.gradients(weights, *batch), direction))
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def test_the_papers_nine_optimizers_learn_digits_and_all_differ(tmp_path):
    metrics = tuned_metrics(study(" Digits", "paper", tmp_path, steps=60, seeds=2))
    assert len({found["test_loss"] for found in metrics.values()}) == 9
    assert max(found["test_error"] for found in metrics.values()) < 0.3


@pytest.mark.parametrize(
    ("task", "size", "steps", "bound"),
    [
        ("mnist", "reduced", 8, 0.6),
        ("ptb", "reduced", 8, 11),
        ("word2vec", "reduced", 30, 35),
        ("word2vec", "full", 10, 40),
    ],
)
def test_the_papers_tasks_learn_with_paired_runs(data, tmp_path, monkeypatch, task, size, steps, bound):
    pytest.importorskip("torch")
    monkeypatch.setattr("steprule.compare.tasks.mnist.HELD_OUT", 50)
    entrants = [fixed_rate("adam", "adam"), fixed_rate("nadam", "nadam")]
    results = study(task, entrants, tmp_path / "out", size=size, data=data, steps=steps, **ONE_SETTING).results
    assert results["scored_on"].startswith("test_")
    assert results["pairing"] == {"weights": "held", "batches": "held"}
    assert results["entrants"][0]["mean"] < bound


def test_the_full_sizes_are_the_standard_models():
    pytest.importorskip("torch")
    from steprule.compare.tasks import BUILT_IN_TASKS, mnist, ptb

    models = mnist.network(mnist.SIZES["full"]), ptb.LanguageModel(*ptb.SIZES["full"][:2])
    assert [sum(p.numel() for p in model.parameters()) for model in models] == [1_663_370, 4_653_200]
    steps = BUILT_IN_TASKS["ptb"].steps_by_size["full"]
    epoch = (929_589 // 20 - 1) // 20
    assert [ptb.rate_factor(done, steps) for done in (5 * epoch - 1, 5 * epoch, steps - 1)] == [1, 0.5, 0.5**8]


def test_the_readme_example(tmp_path, capsys):
    pytest.importorskip("torch")
    lines = EXAMPLE.read_text().splitlines()
    assert len(lines) <= 15
    _, task, *options = next(line for line in lines if "# steprule" in line).partition("# steprule")[2].split()
    assert (
        main(
            ["compare", str(EXAMPLE.parent / task), *options, "--steps", "30", "--workers", "0", "--out", str(tmp_path)]
        )
        == 0
    )
    shown = capsys.readouterr().out
    assert shown.startswith("Use ")
    assert "steprule.torch." in shown
    assert "Judged on validation loss" in shown


def first_weights(trial):
    return np.random.default_rng(trial.seeds.weights).normal(size=3).astype(np.float32)


def numpy_task(trial):
    weights = first_weights(trial)
    optimizer = trial.optimizer.numpy([weights])
    for done in range(trial.steps):
        optimizer.param_groups[0]["lr"] = trial.optimizer.lr * 0.5**done
        optimizer.step([2 * weights])
    trial.report(trial.steps, val_loss=weights @ weights)


def torch_task(trial):
    torch = pytest.importorskip("torch")
    weights = torch.tensor(first_weights(trial), requires_grad=True)
    optimizer = trial.optimizer.torch(iter([weights]))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(trial.steps):
        weights.grad = 2 * weights.detach()
        optimizer.step()
        scheduler.step()
    trial.report(trial.steps, val_loss=weights @ weights)


def optax_task(trial):
    optax = pytest.importorskip("optax")
    weights = first_weights(trial)
    optimizer = trial.optimizer.optax(schedule=lambda lr: optax.exponential_decay(lr, 1, 0.5))
    state = optimizer.init(weights)
    for _ in range(trial.steps):
        updates, state = optimizer.update(2 * weights, state, weights)
        weights = optax.apply_updates(weights, updates)
    trial.report(trial.steps, val_loss=weights @ weights)


def keras_task(trial):
    keras = pytest.importorskip("keras")
    weights = keras.Variable(first_weights(trial))
    optimizer = trial.optimizer.keras(schedule=lambda lr: keras.optimizers.schedules.ExponentialDecay(lr, 1, 0.5))
    for _ in range(trial.steps):
        optimizer.apply([keras.ops.convert_to_tensor(2 * weights.numpy())], [weights])
    trial.report(trial.steps, val_loss=weights.numpy() @ weights.numpy())


@pytest.mark.parametrize("task", [torch_task, optax_task, keras_task])
def test_every_framework_gives_numpys_result(tmp_path, task):
    entrants = [fixed_rate("nadam", "nadam", 0.2), fixed_rate("nag", "nag", 0.2)]
    options = ONE_SETTING | {"steps": 3, "weight_decay": 0.1}
    expected = tuned_metrics(study(numpy_task, entrants, tmp_path / "numpy", **options))
    for name, metrics in tuned_metrics(study(task, entrants, tmp_path / "other", **options)).items():
        assert metrics == pytest.approx(expected[name], rel=1e-4)


def test_a_third_party_optimizer_enters_from_a_file_and_shares_the_weight_decay(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "peers.py").write_text(
        "import torch\nfrom steprule.compare import Entrant\n"
        "Stock = Entrant('stock', torch.optim.AdamW, space={'lr': (1e-5, 0.1)})\n"
    )
    entrants = [Entrant("adam", "adam", space={"lr": (1e-5, 0.1)}), f"{tmp_path}/peers.py:Stock"]
    metrics = tuned_metrics(study(torch_task, entrants, tmp_path / "out"))
    assert metrics["Stock"] == pytest.approx(metrics["adam"], rel=1e-5)


@pytest.mark.parametrize(("library", "steps"), [("keras", 1), ("lightning", 10), ("jax", 10)])
def test_the_worked_tasks_learn_with_paired_runs(tmp_path, library, steps):
    pytest.importorskip(library)
    task = f"{EXAMPLE.with_name(f'compare_{library}.py')}:task"
    tune = {"warmup": (1, 2)} if library == "lightning" else None
    result = study(task, [fixed_rate("adam", "adam", 0.03)], tmp_path, steps=steps, tune=tune, **ONE_SETTING)
    assert result.results["pairing"] == {"weights": "held", "batches": "held"}
    assert result.results["entrants"][0]["mean"] < 2.2  # guessing gives 2.3
    assert "never used" not in str(result)


def first_step(framework, optimizer, weights):
    """The weights after a step of a pasted optimizer along the tasks' gradient."""
    if framework == "torch":
        weights.grad = 2 * weights.detach()
        optimizer.step()
        return weights.detach().numpy()
    if framework == "numpy":
        optimizer.step([2 * weights])
        return weights
    if framework == "optax":
        return weights + optimizer.update(2 * weights, optimizer.init(weights), weights)[0]
    optimizer.apply([2 * weights], [weights])
    return weights.numpy()


@pytest.mark.parametrize("framework", ["numpy", "torch", "optax", "keras"])
def test_the_answer_runs_as_pasted_and_counts_its_state(tmp_path, framework):
    library = pytest.importorskip(framework)
    entrant = Entrant("mine", "adamw", space={"lr": (0.1, 0.3), "beta1": (0.5, 0.9)}, convention="textbook")
    result = study(globals()[f"{framework}_task"], [entrant], tmp_path, steps=1, weight_decay=0.5, **ONE_SETTING)
    weights = np.array([1, -2, 3], np.float32)
    if framework in ("torch", "keras"):
        weights = library.tensor(weights, requires_grad=True) if framework == "torch" else library.Variable(weights)
    namespace = {"params": [weights], "model": SimpleNamespace(parameters=lambda: [weights])}
    exec(result.code, namespace)
    assert f"steprule.{framework}." in result.code
    assert f"betas=({result.settings['beta1']}, 0.999)" in result.code
    # Adam's first step has the length of the rate.
    lr = result.settings["lr"]
    expected = np.array([1, -2, 3]) * (1 - 0.5 * lr) - lr * np.array([1, -1, 1])
    assert np.asarray(first_step(framework, namespace["optimizer"], weights)) == pytest.approx(expected, abs=1e-3)
    # Two moments of three numbers, and a counter or two.
    assert 24 <= result.results["entrants"][0]["state_bytes"] <= 40


def test_a_pasted_third_party_optimizer_has_the_tasks_keywords(tmp_path):
    torch = pytest.importorskip("torch")

    def task(trial):
        weights = torch.ones(1, requires_grad=True)
        trial.optimizer.torch([weights], eps=trial.settings["eps"], foreach=False)
        trial.report(1, val_loss=np.log10(trial.settings["eps"] / 1e-5) ** 2)

    entrant = Entrant("stock", torch.optim.RAdam, space={"lr": (1e-5, 0.1)})
    result = study(task, [entrant], tmp_path, tune={"eps": (1e-8, 1e-3)})
    exec(result.code, namespace := {"model": torch.nn.Linear(1, 1)})
    assert result.code.startswith("from torch.optim import RAdam\n")
    assert namespace["optimizer"].defaults["foreach"] is False
    assert namespace["optimizer"].defaults["eps"] == namespace["task_settings"]["eps"] == result.settings["task.eps"]


def muon_step(framework, build, matrix, vector):
    """Both weights after one step on half their squared norm."""
    library = pytest.importorskip(framework)
    if framework == "optax":
        weights, optimizer = [vector, matrix], build(None)
        return library.apply_updates(weights, optimizer.update(weights, optimizer.init(weights), weights)[0])
    if framework == "numpy":
        weights = [vector.copy(), matrix.copy()]
        build(weights).step([vector, matrix])
    elif framework == "keras":
        weights = [library.Variable(vector), library.Variable(matrix)]
        build(None).apply([library.ops.array(vector), library.ops.array(matrix)], weights)
        return [weight.numpy() for weight in weights]
    else:
        weights = [library.tensor(vector), library.tensor(matrix)]
        for weight in weights:
            weight.grad = weight.clone()
        build(weights).step()
    return weights


@pytest.mark.parametrize("framework", ["numpy", "torch", "optax", "keras"])
def test_muon_enters_with_adamw_and_its_answer_runs_as_pasted(tmp_path, framework):
    matrix, vector = np.diag([1, 2, 3]).astype(np.float32), np.array([1, -2], np.float32)

    def task(trial):
        factory = getattr(trial.optimizer, framework)
        weights = muon_step(framework, lambda params: factory(params) if params else factory(), matrix, vector)
        trial.report(1, val_loss=sum(np.square(np.asarray(weight)).sum() for weight in weights))

    def pasted(params):
        exec(result.code, namespace := {"params": params, "model": SimpleNamespace(parameters=lambda: iter(params))})
        return namespace["optimizer"]

    entrant = Entrant("muon", "muon", space={"lr": (0.1, 0.2)})
    result = study(task, [entrant], tmp_path, steps=1, weight_decay=0.5, **ONE_SETTING)
    lr, (new_vector, new_matrix) = result.settings["lr"], map(np.asarray, muon_step(framework, pasted, matrix, vector))
    assert new_vector == pytest.approx((1 - 0.5 * lr) * vector - lr * np.sign(vector), abs=1e-3)
    # Muon brings each singular value near to 1, and scales the step to the size of AdamW's.
    assert np.diag((1 - 0.5 * lr) * matrix - new_matrix) == pytest.approx([0.2 * 3**0.5 * lr] * 3, rel=0.35)
