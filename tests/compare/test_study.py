"""What a study takes, and the answer that it gives, from the Python entry point."""

import math

import numpy as np
import pytest
from compare.toy_tasks import by_name, noise, noisy_bowl, read_script, runs, scripted, study, valley

import steprule
from steprule.compare import Entrant, Range, StudyError, TaskError

pytestmark = pytest.mark.usefixtures("no_charts")


def lion_update(g, h, m):
    return h.lr * steprule.sign(h.betas[0] * m + (1 - h.betas[0]) * g), h.betas[1] * m + (1 - h.betas[1]) * g


SIGNED = steprule.Rule(
    "Signed", lion_update, state={"m": steprule.Slot("exp_avg")}, defaults={"lr": 1e-4, "betas": (0.9, 0.99)}
)


def test_the_answer_comes_first_and_sorts_the_rest(tmp_path):
    entrants = [valley("far", 2), valley("close", 1.01, 0.002), valley("best", 1, 0.002), valley("noisy", 1.2, 0.5)]
    result = study(read_script, entrants, tmp_path, seeds=7, margin=0.05)
    standings = {name: entrant["standing"] for name, entrant in by_name(result).items()}
    assert standings == {"best": "use", "close": "as good", "noisy": "undecided", "far": "worse"}
    assert (result.best, result.results["answer"]["as_good"]) == ("best", ["close"])
    assert result.settings["lr"] == pytest.approx(0.01, rel=0.1)
    assert str(result).startswith("Use best.\n")
    assert "As good, to within 0.05: close." in str(result)
    assert str(result).isascii()


def test_a_noisy_entrant_that_leads_by_luck_is_passed_over(tmp_path):
    lucky = iter([0.2, 1.7, 0.3, 1.6, 0.1, 1.5, 0.4])
    noisy = scripted("noisy", lambda lr, trial: next(lucky) if trial.final else 1)
    result = study(read_script, [noisy, valley("steady", 1)], tmp_path, seeds=7)
    assert by_name(result)["noisy"]["mean"] < by_name(result)["steady"]["mean"]
    assert (result.best, result.results["answer"]["as_good"]) == ("steady", [])
    assert "noisy did better on average, but varies too much" in str(result)
    assert result.results["answer"]["loses_at_most"] > 0.17


@pytest.mark.parametrize(("metric", "floor", "margin"), [("loss", 200, 2), ("accuracy", 0.9, 0.0018)])
def test_the_default_margin_is_a_stated_share_of_the_best_score(tmp_path, metric, floor, margin):
    result = study(read_script, [scripted("one", lambda lr, trial: {f"val_{metric}": floor})], tmp_path, metric=metric)
    assert result.results["margin"] == pytest.approx(margin)
    assert f"a margin of {margin} ({100 * margin / floor:.1g}% of the best)" in str(result)


def test_steps_to_a_common_target(tmp_path):
    def task(trial):
        pace = trial.optimizer.optax()(trial)
        for step in range(1, 21):
            trial.report(step, val_loss=1 + 20 / (pace * step))

    entrants = [scripted(str(pace), lambda lr, trial, pace=pace: pace) for pace in (4, 2, 1)]
    result = study(task, entrants, tmp_path, margin=0)
    assert result.results["target"] == 1.5
    assert [entrant["steps_to_target"] for entrant in result.results["entrants"]] == [10, 20, None]


@pytest.mark.parametrize(("preset", "tuned"), [("quick", 1), ("standard", 2), ("Thorough", 3)])
def test_presets_add_momentum_and_then_epsilon(tmp_path, preset, tuned):
    result = study(noisy_bowl, "adam,sgd:optax", tmp_path, preset=preset, trials=1, seeds=2, steps=1)
    assert list(by_name(result)["adam"]["space"]) == ["lr", "beta1", "eps"][:tuned]
    assert list(by_name(result)["sgd:optax"]["space"]) == ["lr"]
    assert runs(result, "sgd:optax", "defaults") == []


def test_settings_are_tuned_on_validation_and_judged_on_test_data(tmp_path):
    def misled(lr, trial):
        return {"val_loss": abs(math.log10(lr) + 2), "test_loss": 10 + lr + noise(trial, 1) / 100}

    honest = scripted("honest", lambda lr, trial: {"val_loss": 9, "test_loss": 1 + noise(trial) / 100})
    result = study(read_script, [scripted("misled", misled), honest], tmp_path)
    assert by_name(result)["misled"]["settings"]["lr"] == pytest.approx(0.01, rel=0.3)
    assert (result.verdict("Honest", "misled"), result.verdict("misled", "honest")) == ("better", "worse")
    assert all("test_loss" not in run["metrics"] for run in runs(result, "misled", "locate", "probe"))
    assert "Use honest: it is the best." in str(result)


def test_perplexity_is_compared_as_a_ratio_and_accuracy_upwards(tmp_path):
    def entrant(name, factor):
        return scripted(
            name, lambda lr, trial: dict.fromkeys(["val_perplexity", "val_accuracy"], factor * math.exp(noise(trial)))
        )

    entrants = [entrant("high", 100), entrant("low", 80)]
    (pair,) = study(read_script, entrants, tmp_path / "a", metric="perplexity").results["comparisons"]
    assert (pair["first"], pair["verdict"], pair["mean"]) == ("low", "better", pytest.approx(-0.2))
    wide = study(read_script, entrants, tmp_path / "b", metric="perplexity", margin=0.3)
    assert wide.verdict("low", "high") == "equivalent"
    upwards = study(read_script, entrants, tmp_path / "c", metric="accuracy", log_scale=True)
    assert (upwards.best, upwards.verdict("high", "low")) == ("high", "better")


def test_broken_pairing_is_reported(tmp_path):
    def task(trial):
        trial.fingerprint(weights=np.random.default_rng().normal(size=3), batches=[1, 2, 3])
        noisy_bowl(trial)

    def same_order(trial):
        trial.fingerprint(batches=[1, 2, 3])
        read_script(trial)

    assert "same seed differed in their initial weights" in str(study(task, "adam,sgd", tmp_path / "a"))
    assert "Every seed gave the same batch order" in str(study(same_order, [valley("one", 1)], tmp_path / "b"))


@pytest.mark.parametrize(
    ("use", "warned"),
    [
        (lambda trial: trial.seeds.weights + trial.seeds.dropout + trial.seeds[0], True),
        (lambda trial: trial.seeds.batches, False),
        (lambda trial: trial.seeds[1], False),
        (lambda trial: max(*trial.seeds), False),
        (lambda trial: next(trial.batches(4, 2))[0], False),
    ],
)
def test_a_task_that_never_used_its_batch_seed_is_named_beside_the_answer(tmp_path, use, warned):
    text = str(study(read_script, [scripted("one", lambda lr, trial: use(trial))], tmp_path))
    assert ("never used trial.seeds.batches" in text.partition("Standing")[0]) == warned


@pytest.mark.parametrize("form", ["coupled", "decoupled", None])
def test_one_weight_decay_comes_with_one_form(tmp_path, form):
    result = study(noisy_bowl, "adam,adamw", tmp_path, weight_decay=0.5, decay_form=form)
    assert result.verdict("adam", "adamw") == "equivalent"
    assert "adam and adamw gave the same results" in str(result)
    assert (
        result.results["entrants"][0]["mean"] != by_name(study(noisy_bowl, "adam", tmp_path / "none"))["adam"]["mean"]
    )


@pytest.mark.parametrize("weight_decay", ["Tune", (1e-3, 0.5)])
def test_tuned_weight_decay_takes_each_optimizers_own_form(tmp_path, weight_decay):
    def task(trial):
        (group,) = trial.optimizer.numpy([np.ones(1)]).param_groups
        best = 0.1 if group["decoupled_weight_decay"] else 3e-3
        trial.report(1, val_loss=1 + np.log10(group["weight_decay"] / best) ** 2 + np.log10(group["lr"] / 0.01) ** 2)

    found = by_name(study(task, "adam,adamw", tmp_path, weight_decay=weight_decay, seeds=7))
    assert found["adam"]["settings"]["weight_decay"] == pytest.approx(3e-3, rel=0.3)
    assert found["adamw"]["settings"]["weight_decay"] == pytest.approx(0.1, rel=0.3)
    assert f"weight_decay={found['adam']['settings']['weight_decay']})" in found["adam"]["code"]


def test_an_entrants_own_weight_decay_stands(tmp_path):
    entrants = [Entrant("fixed", "adam", settings={"weight_decay": 0.3}), "adamw"]
    found = by_name(study(noisy_bowl, entrants, tmp_path, weight_decay=0.1))
    assert found["fixed"]["code"].endswith("weight_decay=0.3)")
    assert found["adamw"]["code"].endswith("weight_decay=0.1)")


def test_a_single_entrant_is_tuned_with_settings_of_the_task(tmp_path):
    def loss(lr, trial):
        layers, warmup = trial.settings["layers"], trial.settings["warmup"]
        assert isinstance(layers, int)
        return 1 + math.log10(lr / 0.01) ** 2 + (layers - 3) ** 2 / 10 + 20 * (warmup - 0.1) ** 2 + noise(trial)

    tune = {"layers": (1, 6), "warmup": (0, 0.5)}
    result = study(read_script, [scripted("one", loss)], tmp_path, tune=tune, seeds=12, margin=0)
    assert result.settings == pytest.approx({"lr": 0.01, "task.layers": 3, "task.warmup": 0.1}, rel=0.2)
    assert "task_settings = {'layers': 3, 'warmup': 0." in result.code
    assert result.results["comparisons"] == []


def test_a_rule_of_ones_own_can_enter(tmp_path):
    entrant = Entrant("signed", SIGNED, space={"lr": (1e-4, 0.1), "beta1": Range(0.01, 0.5, one_minus=True)})
    signed = by_name(study(noisy_bowl, [entrant, "sgd"], tmp_path, workers=1))["signed"]
    assert signed["metrics"]["val_loss"] < signed["at_defaults"]
    assert "m' = beta2 * m" in signed["recurrence"]
    exec(signed["code"], namespace := {"params": [np.ones(2)]})
    assert namespace["optimizer"].rule is SIGNED
    assert namespace["optimizer"].defaults["betas"] == (signed["settings"]["beta1"], 0.99)


def test_a_built_in_rule_without_a_row_or_betas_or_epsilon_can_enter(tmp_path, monkeypatch):
    monkeypatch.setitem(steprule.RULES, "plain", steprule.Rule("Plain", lambda g, h: h.lr * g, defaults={"lr": 0.01}))
    result = study(noisy_bowl, "plain", tmp_path, preset="thorough")
    assert list(result.settings) == ["lr"]
    assert "steprule.numpy.from_rule(steprule.RULES['plain'])(params, lr=" in result.code


@pytest.mark.exhaustive
def test_every_built_in_rule_can_enter_under_every_preset(tmp_path):
    def task(trial):
        weights = np.ones((2, 2))
        trial.optimizer.numpy([weights]).step([weights / 2])
        trial.report(1, val_loss=np.sum(weights**2))

    for name in steprule.RULES:
        assert study(task, name, tmp_path / name, preset="thorough", weight_decay="tune", seeds=2).best == name


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (lambda trial: 1 / 0, r"(?s)Traceback.*1 / 0.*ZeroDivisionError"),
        (lambda trial: trial.report(1, val_loss=1.0), "never built its optimizer"),
        (lambda trial: trial.optimizer([]), "Name the framework"),
        (lambda trial: trial.optimizer.numpy([np.ones(1)]), r"val_loss=\.\.\.\), but it reported nothing"),
        (lambda trial: trial.optimizer.numpy([np.ones(1)], lr=1.0), "The study sets lr"),
    ],
)
def test_a_failing_task_is_shown_and_never_scored(tmp_path, task, message):
    with pytest.raises(TaskError, match=message):
        study(task, "adam,sgd", tmp_path)
    assert not list(tmp_path.glob("runs/*"))
    # With no run to lose, the repaired task may use the same folder.
    assert study(noisy_bowl, "adam,sgd", tmp_path).best in ("adam", "sgd")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": ""}, "1 to 20 optimizers, not 0"),
        ({"optimizers": "adam,adma"}, "Unknown optimizer 'adma'"),
        ({"optimizers": "adam,ADAM:torch"}, "adam is entered twice"),
        ({"optimizers": "adam,adamax:tf1"}, "does not exist in the convention 'tf1'"),
        ({"optimizers": ["adam", dict]}, "Wrap it"),
        ({"preset": "fast"}, "Choose from quick, standard, thorough"),
        ({"metric": "bleu"}, "Set goal to min or max"),
        ({"seeds": 1}, "at least 2 seeds"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"margin": math.nan}, "margin must be zero or more"),
        ({"trials": 10**9}, "from 1 to 1,000"),
        ({"workers": -1}, "workers must be"),
        ({"workers": 10**12}, "workers must be a whole number from 0 to"),
        ({"threads": 10**12}, "threads must be a whole number from 1 to"),
        ({"gpus": "first"}, "gpus must list device numbers"),
        ({"gpus": 2}, "gpus must list device numbers"),
        ({"gpus": [0]}, "gpus needs worker processes"),
        ({"weight_decay": "some"}, "a number, a range or 'tune'"),
        ({"weight_decay": (0, 1)}, "0 < low < high"),
        ({"tune": {"batch": [16, 32, 64]}}, r"range of batch must be a Range or a pair"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "not both"),
        ({"scheduler": "127.0.0.1:port", "workers": None}, "No Dask scheduler answers at 127.0.0.1:port"),
        ({"data": "here"}, "for the built-in tasks"),
        ({"task": "cifar"}, "Unknown task 'cifar'"),
        ({"task": "absent.py:task"}, "There is no file absent.py"),
        ({"task": "model.py"}, "as in model.py:task"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(StudyError, match=message):
        study(**{"task": noisy_bowl, "optimizers": "adam,sgd", "out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": dict}, "needs a range of learning rates"),
        ({"space": {"lr": (0, 1)}}, "0 < low < high"),
        ({"space": {"lr": (0.1, 1), "rho": (0.1, 1)}}, "no setting named rho"),
        ({"settings": {"rho": 1}}, "no setting named rho"),
        ({"space": {"lr": Range(0, 1, linear=True)}}, "must be a plain one"),
        ({"name": "two\nlines"}, "printable"),
    ],
)
def test_a_bad_entrant_is_refused(options, message):
    with pytest.raises(StudyError, match=message):
        Entrant(**{"name": "mine", "optimizer": "adam"} | options)
