"""`steprule compare`."""

import argparse
import sys

from steprule.compare.design.catalogue import SETS, built_in
from steprule.compare.design.plan import PRESETS
from steprule.compare.errors import StudyError, TaskError
from steprule.compare.study import compare
from steprule.compare.tasks import BUILT_IN_TASKS

_RESUME = "Finished runs are saved, and the same command goes on from them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # An option that is left out takes the default of `compare` itself.
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("task", help=f"FILE.py:FUNCTION, or one of {', '.join(BUILT_IN_TASKS)}")
    parser.add_argument(
        "--optimizers",
        nargs="+",
        metavar="NAMES",
        help=f"NAME[:CONVENTION] or FILE.py:ENTRANT, separated by commas (default: adam,nadam). "
        f"Names: {', '.join(built_in())}; or the set {', '.join(SETS)}",
    )
    parser.add_argument("--out", metavar="FOLDER", help="where runs, results and the report go (default: study)")
    parser.add_argument("--quiet", action="store_true", help="print nothing but errors")

    plan = parser.add_argument_group("the plan").add_argument
    plan("--preset", help=f"the budget: {', '.join(PRESETS)} (default: quick)")
    plan("--steps", type=int, help="steps in each run (default: 1000, or a built-in task's own)")
    plan("--metric", metavar="NAME", help="choose on val_NAME, and judge on test_NAME if reported (default: loss)")
    plan("--goal", help="min or max; known for loss, error, perplexity and accuracy")
    plan("--log-scale", action=argparse.BooleanOptionalAction, help="compare ratios (default for perplexity)")
    plan(
        "--margin",
        type=float,
        help="the smallest difference that matters; on a log scale, 0.01 is 1%% (default: 1%% of the best score)",
    )
    plan("--trials", type=int, help="first learning rates for each optimizer, in place of the preset's")
    plan("--seeds", type=int, help="the most rounds, each on a fresh seed, in place of the preset's")
    plan("--searches", type=int, help="multiplies the rounds (default: 1)")
    plan("--widen", type=int, metavar="N", help="start with N more decades each way in built-in ranges of rates")
    plan("--seed", type=int, help="the seed of all other seeds (default: 0)")
    plan("--weight-decay", type=_decay, help="a number for all (default: 0); or tune, or LOW:HIGH, to tune it for each")
    plan("--decay-form", help="decoupled, coupled or own (default: own if it is tuned, and otherwise decoupled)")
    plan(
        "--tune",
        nargs="+",
        action="extend",
        type=_setting,
        metavar="NAME=LOW:HIGH",
        help="the task's own settings, which it reads from trial.settings",
    )

    paper = parser.add_argument_group("the paper's tasks").add_argument
    paper("--size", help="reduced (default) or full")
    paper("--data", metavar="FOLDER", help="read the data from here instead of downloading it")

    machines = parser.add_argument_group("machines").add_argument
    machines("--workers", type=int, help="processes on this machine (default: fill the cores); 0 runs in this one")
    machines("--threads", type=int, help="threads for each run (default: 1)")
    machines("--gpus", metavar="NUMBERS", help="such as 0,1: a worker for each, which sees that device alone")
    machines("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")


def run(arguments: argparse.Namespace) -> int:
    options = {key: value for key, value in vars(arguments).items() if key != "command"}
    options["tune"] = dict(options.get("tune", ()))
    try:
        compare(**options)
    except (StudyError, ImportError) as error:
        return _fail(str(error), 2)
    except TaskError as error:
        return _fail(str(error), 1)
    except BrokenPipeError:
        raise
    except OSError as error:
        return _fail(f"{error}. {_RESUME}", 1)
    except KeyboardInterrupt:
        return _fail(f"Stopped. {_RESUME}", 130)
    return 0


def _pair(text: str) -> tuple[float, ...]:
    """Ends that are written as integers stay integers."""
    try:
        low, high = (int(end) if end.strip().lstrip("-").isdecimal() else float(end) for end in text.split(":"))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a range. Write LOW:HIGH, as in 0.001:0.1") from None
    return low, high


def _decay(text: str) -> float | tuple[float, ...] | str:
    if ":" in text:
        return _pair(text)
    try:
        return float(text)
    except ValueError:
        return text


def _setting(text: str) -> tuple[str, tuple[float, ...]]:
    name, _, span = text.partition("=")
    if not name.strip() or not span:
        raise argparse.ArgumentTypeError(f"{text!r} is not a setting. Write NAME=LOW:HIGH, as in batch=16:256")
    return name.strip(), _pair(span)


def _fail(message: str, status: int) -> int:
    print(f"steprule compare: {message}", file=sys.stderr)
    return status
