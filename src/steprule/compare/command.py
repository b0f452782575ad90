"""`steprule compare`."""

import argparse
import sys

from steprule.compare.entrants import BUILT_IN, SETS
from steprule.compare.errors import StudyError, TaskError
from steprule.compare.plan import PRESETS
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
        f"Names: {', '.join(BUILT_IN)}; or the set {', '.join(SETS)}",
    )
    parser.add_argument("--out", metavar="FOLDER", help="where runs, results and the report go (default: study)")
    parser.add_argument("--quiet", action="store_true", help="print nothing but errors")

    plan = parser.add_argument_group("the plan").add_argument
    plan("--preset", help=f"the budget: {', '.join(PRESETS)} (default: quick)")
    plan("--steps", type=int, help="steps in each run (default: 1000, or a built-in task's own)")
    plan("--metric", metavar="NAME", help="choose on val_NAME, and judge on test_NAME if reported (default: loss)")
    plan("--goal", help="min or max; known for loss, error, perplexity and accuracy")
    plan("--log-scale", action=argparse.BooleanOptionalAction, help="compare ratios (default for perplexity)")
    plan("--margin", type=float, help="the smallest difference that matters; on a log scale, 0.01 is 1%%")
    plan("--trials", type=int, help="tuning trials for each optimizer, in place of the preset's")
    plan("--searches", type=int, help="independent searches, in place of the preset's")
    plan("--seeds", type=int, help="fresh seeds for each search, in place of the preset's")
    plan("--widen", type=int, metavar="N", help="N more decades of learning rate each way, and 2^N times the trials")
    plan("--seed", type=int, help="the seed of all other seeds (default: 0)")
    plan("--weight-decay", type=float, help="shared by all optimizers (default: 0)")
    plan("--decay-form", help="decoupled (default) or coupled")

    built_in = parser.add_argument_group("the paper's tasks").add_argument
    built_in("--size", help="reduced (default) or full")
    built_in("--data", metavar="FOLDER", help="read the data from here instead of downloading it")

    machines = parser.add_argument_group("machines").add_argument
    machines("--workers", type=int, help="processes on this machine (default: fill the cores); 0 runs in this one")
    machines("--threads", type=int, help="threads for each run (default: 1)")
    machines("--scheduler", metavar="ADDRESS", help="run on the Dask cluster with this scheduler")


def run(arguments: argparse.Namespace) -> int:
    try:
        compare(**{key: value for key, value in vars(arguments).items() if key != "command"})
    except (StudyError, ImportError) as error:
        return _fail(str(error), 2)
    except TaskError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error}. {_RESUME}", 1)
    except KeyboardInterrupt:
        return _fail(f"Stopped. {_RESUME}", 130)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"steprule compare: {message}", file=sys.stderr)
    return status
