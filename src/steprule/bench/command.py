"""`steprule bench`: runs suites, and prints a table or JSON."""

import argparse
import inspect
import json
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib import import_module
from statistics import geometric_mean

from steprule.bench.shapes import SHAPES, USUAL_SHAPES
from steprule.bench.timing import LIMIT, OURS, Cell
from steprule.rules import RULES

SUITES = ("torch", "loop", "storage", "corner", "numpy", "keras", "optax")
_OPTIMIZERS = {key: rule.name for key, rule in RULES.items()}


def _choice_list(choices: dict[str, str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        words = [word.strip().lower() for word in text.split(",")]
        if words == ["all"]:
            return list(choices.values())
        if unknown := [word for word in words if word not in choices]:
            raise argparse.ArgumentTypeError(f"unknown name {unknown[0]!r}. Choose from: all, {', '.join(choices)}")
        return [choices[word] for word in words]

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, choices, default in (
        ("--suite", dict(zip(SUITES, SUITES, strict=True)), "torch,loop"),
        ("--optimizers", _OPTIMIZERS, "all"),
        ("--shapes", dict(zip(SHAPES, SHAPES, strict=True)), ",".join(USUAL_SHAPES)),
    ):
        text = f"all, or any of {', '.join(choices)}, with commas (default: {default})"
        parser.add_argument(flag, type=_choice_list(choices), default=default, metavar="NAMES", help=text)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which is slow to start")
    parser.add_argument("--seconds", type=float, default=1.0, help="the least time to spend on a row (default: 1)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a table")


def run(arguments: argparse.Namespace) -> int:
    try:
        suites = {name: _cells(name, arguments) for name in arguments.suite}
    except ImportError as error:
        raise SystemExit(f"steprule bench: {error}") from None
    if arguments.json:
        results = [
            {"suite": name, **asdict(cell), "speedup": cell.speedup} for name, cells in suites.items() for cell in cells
        ]
        machine = {"platform": platform.platform(), "cores": os.cpu_count(), "device": arguments.device}
        print(json.dumps({"format_version": 1, **machine, "cells": results}, indent=1))
        return 0
    for name, cells in suites.items():
        print(f"\n{name}: median milliseconds. Speedup is over the best peer, torch.compile aside.")
        print(f"{'':52}{OURS:>9}{'speedup':>9}{'GB/s':>7}{'limit':>7}  peers")
        done = []
        for cell in cells:
            print(_line(cell), flush=True)
            done.append(cell)
        if not done:
            print("no peer is installed for these optimizers")
            continue
        worst = ", ".join(
            f"{cell.speedup:.2f}x ({cell.work}, {cell.shapes})"
            for cell in sorted(done, key=lambda cell: cell.speedup)[:3]
        )
        print(f"geometric mean {geometric_mean(cell.speedup for cell in done):.2f}x; worst {worst}")
    return 0


def _cells(suite: str, arguments: argparse.Namespace) -> Iterator[Cell]:
    module = import_module(f"steprule.bench.{suite}_suite")
    cells = module.cells
    accepted = inspect.signature(cells).parameters
    if arguments.device == "cuda":
        if "device" not in accepted:
            raise SystemExit(f"steprule bench: the {suite} suite runs only on the CPU")
        if not import_module("torch").cuda.is_available():
            raise SystemExit("steprule bench: torch finds no CUDA device")
    options = {"device": arguments.device, "compiled": arguments.compile}
    return cells(
        list(filter(module.has_peer, arguments.optimizers)),
        arguments.shapes,
        arguments.seconds,
        **{name: options[name] for name in options.keys() & accepted},
    )


def _line(cell: Cell) -> str:
    rates = [
        f"{cell.bytes_moved / cell.seconds[name] / 1e9:.0f}" if cell.bytes_moved and name in cell.seconds else ""
        for name in (OURS, LIMIT)
    ]
    others = [f"{name} {1000 * seconds:.3g}" for name, seconds in cell.seconds.items() if name not in (OURS, LIMIT)]
    others += [f"{value:.3g} {name}" for name, value in cell.notes.items()]
    figures = f"{1000 * cell.seconds[OURS]:9.3g}{cell.speedup:8.2f}x{rates[0]:>7}{rates[1]:>7}"
    return f"{f'{cell.work}: {cell.shapes}':52}{figures}  {', '.join(others)}"
