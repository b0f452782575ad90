"""The command line. A command is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

COMMANDS = {
    "bench": ("steprule.bench.command", "step times on this machine beside the installed peers"),
    "compare": ("steprule.compare.command", "which optimizer to use for a task, and with which settings"),
    "explain": ("steprule.explain", "an optimizer's recurrence and defaults in each convention"),
    "paths": ("steprule.paths", "a picture of how the optimizers cross a surface"),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Not every terminal has every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="steprule", description="Fused, exact adaptive gradient optimizers.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported, since each needs other extras.
        if words[:1] == [name]:
            try:
                module = import_module(module_name)
            except ImportError as error:
                parser.exit(2, f"steprule {name}: {error}\n")
            module.add_arguments(command)
    arguments = parser.parse_args(words)
    # A reader such as `head` may stop early.
    with suppress(BrokenPipeError):
        return module.run(arguments) or 0
    return 1
