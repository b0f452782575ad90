"""The protocol, from the Python entry point."""

import math
from collections import Counter

import numpy as np
import pytest
from compare.toy_tasks import noise, noisy_bowl, read_script, scripted, study

import steprule
from steprule.compare import Entrant, Range, StudyError, TaskError

pytestmark = pytest.mark.usefixtures("no_charts")
STEADY = scripted("steady", lambda lr, trial: 5 + noise(trial))


def runs(result, entrant, phase):
    return [run for run in result.results["runs"] if (run["entrant"], run["phase"]) == (entrant, phase)]


def by_name(result):
    return {entrant["name"]: entrant for entrant in result.results["entrants"]}


def test_budgets_are_equal_and_runs_are_paired_on_fresh_seeds(tmp_path):
    result = study(noisy_bowl, " Adam , NADAM : Keras", tmp_path, trials=np.int64(8))
    for phase, count in {"tuning": 8, "tuned": 3, "defaults": 3}.items():
        first, second = ([run["seeds"] for run in runs(result, name, phase)] for name in ("adam", "nadam:keras"))
        assert first == second
        assert len(first) == count
    seeds = [
        seed
        for run in runs(result, "adam", "tuned") + runs(result, "adam", "tuning")[:1]
        for seed in run["seeds"].values()
    ]
    assert len(set(seeds)) == 12
    assert result.results["pairing"] == {"weights": "held", "batches": "held"}
    # Eight Sobol points put one trial in each eighth of the range.
    assert sorted(int(8 * run["positions"]["lr"]) for run in runs(result, "adam", "tuning")) == list(range(8))
    assert {run["settings"]["lr"] for run in runs(result, "nadam:keras", "defaults")} == {1e-3}


@pytest.mark.parametrize(("preset", "tuned"), [("quick", 1), ("standard", 2), ("Thorough", 3)])
def test_presets_add_momentum_and_then_epsilon(tmp_path, preset, tuned):
    entrants = by_name(study(noisy_bowl, "adam,sgd:optax", tmp_path, preset=preset, trials=1, seeds=2, steps=1))
    assert list(entrants["adam"]["space"]) == ["lr", "beta1", "eps"][:tuned]
    assert list(entrants["sgd:optax"]["space"]) == ["lr"]
    assert entrants["sgd:optax"]["defaults"]["runs"] == 0


def test_the_choice_is_made_on_validation_and_the_verdict_on_test_data(tmp_path):
    def misled(lr, trial):
        return {"val_loss": abs(math.log10(lr) + 2), "test_loss": 10 + lr + noise(trial, 1) / 100}

    honest = scripted("honest", lambda lr, trial: {"val_loss": 9, "test_loss": 1 + noise(trial) / 100})
    result = study(read_script, [scripted("misled", misled), honest], tmp_path, trials=16)
    assert by_name(result)["misled"]["chosen"][0]["lr"] == pytest.approx(0.01, rel=0.8)
    assert (result.verdict("Honest", "misled"), result.verdict("misled", "honest")) == ("better", "worse")
    assert all("test_loss" not in run["metrics"] for run in runs(result, "misled", "tuning"))
    assert "honest is the best." in str(result)


def test_independent_searches_are_the_observations(tmp_path):
    other = scripted("other", lambda lr, trial: 5 + noise(trial, 1))
    result = study(read_script, [STEADY, other], tmp_path, searches=4, seeds=2)
    (pair,) = result.results["comparisons"]
    first, second = (
        np.array([run["metrics"]["val_loss"] for run in runs(result, pair[key], "tuned")])
        for key in ("first", "second")
    )
    gaps = (first - second).reshape(4, 2).mean(axis=1)
    assert pair["high"] == pytest.approx(gaps.mean() + 3.182446 * gaps.std(ddof=1) / 2)
    assert "these optimizers at this budget" in str(result)


def test_perplexity_is_compared_as_a_ratio_and_accuracy_upwards(tmp_path):
    def entrant(name, factor):
        return scripted(
            name, lambda lr, trial: dict.fromkeys(["val_perplexity", "val_accuracy"], factor * math.exp(noise(trial)))
        )

    entrants = [entrant("high", 100), entrant("low", 80)]
    (pair,) = study(read_script, entrants, tmp_path / "a", metric="perplexity").results["comparisons"]
    assert (pair["first"], pair["verdict"], pair["mean"]) == ("low", "better", pytest.approx(-0.2))
    assert (
        study(read_script, entrants, tmp_path / "b", metric="perplexity", margin=0.3).verdict("low", "high")
        == "equivalent"
    )
    assert (
        study(read_script, entrants, tmp_path / "c", metric="accuracy", log_scale=True).verdict("high", "low")
        == "better"
    )


def test_a_diverged_seed_comes_first_and_rules_the_entrant_out(tmp_path):
    def fragile(lr, trial):
        return math.nan if trial.final and noise(trial) > 0 else 0.1

    hopeless = scripted("hopeless", lambda lr, trial: math.inf)
    result = study(read_script, [scripted("fragile", fragile), hopeless, STEADY], tmp_path, seeds=8)
    count = sum(bool(run["diverged"]) for run in runs(result, "fragile", "tuned"))
    assert 0 < count < 8
    text = str(result)
    assert text.index(f"fragile diverged on {count} of 8 fresh seeds") < text.index("Only steady finished every run.")
    assert "hopeless diverged on 4 of 4 tuning trials" in text
    assert result.verdict("fragile", "steady") == "undecided"


def test_a_winner_at_the_edge_is_flagged_and_widening_gives_everyone_more_trials(tmp_path):
    entrants = [scripted("edge", lambda lr, trial: abs(math.log10(lr) - 0.5)), STEADY]
    assert "edge's best lr lies in the outer 10%" in str(study(read_script, entrants, tmp_path / "a", trials=16))
    wider = study(read_script, entrants, tmp_path / "b", trials=8, widen=2)
    assert by_name(wider)["edge"]["at_edge"] == []
    assert Counter(run["entrant"] for run in wider.results["runs"] if run["phase"] == "tuning") == {
        "edge": 32,
        "steady": 32,
    }


def test_broken_pairing_is_reported(tmp_path):
    def task(trial):
        trial.fingerprint(weights=np.random.default_rng().normal(size=3), batches=[1, 2, 3])
        noisy_bowl(trial)

    def same_order(trial):
        trial.fingerprint(batches=[1, 2, 3])
        read_script(trial)

    assert "same seed differed in their initial weights" in str(study(task, "adam,sgd", tmp_path / "a"))
    twin = scripted("twin", lambda lr, trial: 5 + noise(trial))
    text = str(study(same_order, [STEADY, twin], tmp_path / "b"))
    assert "Every seed gave the same batch order" in text
    assert "steady and twin are equivalent." in text


@pytest.mark.parametrize("form", ["coupled", "decoupled"])
def test_weight_decay_and_its_form_are_shared(tmp_path, form):
    result = study(noisy_bowl, "adam,adamw", tmp_path, weight_decay=0.5, decay_form=form)
    assert by_name(result)["adam"]["tuned"] == by_name(result)["adamw"]["tuned"]
    assert (
        by_name(result)["adam"]["tuned"] != by_name(study(noisy_bowl, "adam,sgd", tmp_path / "none"))["adam"]["tuned"]
    )


def test_a_rule_of_ones_own_can_enter(tmp_path):
    def update(g, h, m):
        return h.lr * steprule.sign(h.betas[0] * m + (1 - h.betas[0]) * g), h.betas[1] * m + (1 - h.betas[1]) * g

    rule = steprule.Rule(
        "Lion", update, state={"m": steprule.Slot("exp_avg")}, defaults={"lr": 1e-4, "betas": (0.9, 0.99)}
    )
    entrant = Entrant("lion", rule, space={"lr": (1e-3, 0.1), "beta1": Range(0.01, 0.5, one_minus=True)})
    lion = by_name(study(noisy_bowl, [entrant, "sgd"], tmp_path, workers=1))["lion"]
    assert lion["tuned"]["mean"] < lion["defaults"]["mean"]
    assert "m' = beta2 * m" in lion["recurrence"]
    assert f"betas=({lion['chosen'][0]['beta1']}, 0.99)" in lion["arguments"][0]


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
    assert len(study(noisy_bowl, "adam,sgd", tmp_path).results["runs"]) == 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": "adam"}, "2 to 20 optimizers, not 1"),
        ({"optimizers": "adam,adma"}, "Unknown optimizer 'adma'"),
        ({"optimizers": "adam,ADAM:torch"}, "adam is entered twice"),
        ({"optimizers": "adam,adamax:tf1"}, "does not exist in the convention 'tf1'"),
        ({"optimizers": ["adam", dict]}, "Wrap it"),
        ({"preset": "fast"}, "Choose from quick, standard, thorough"),
        ({"metric": "bleu"}, "Set goal to min or max"),
        ({"seeds": 1}, "at least 2 seeds"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"margin": math.nan}, "margin must be zero or more"),
        ({"trials": 10**9}, "the limit is 100,000"),
        ({"workers": -1}, "workers must be"),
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
        ({"settings": {"weight_decay": 0.1}}, "share the study's weight_decay"),
        ({"name": "two\nlines"}, "printable"),
    ],
)
def test_a_bad_entrant_is_refused(options, message):
    with pytest.raises(StudyError, match=message):
        Entrant(**{"name": "mine", "optimizer": "adam"} | options)
