"""Prints a calculation on single numbers as a Triton kernel."""

import inspect
from collections.abc import Iterator

from steprule.backends.launcher import Calculation
from steprule.backends.triton.printer import Printer, module_text
from steprule.graph.symbols import leaf, lift, ordered

_SHARES_AT_ONCE = 2048


def parameters_of(calculation: Calculation) -> list[str]:
    return list(inspect.signature(calculation.function).parameters)


def calculation_text(calculation: Calculation) -> str:
    """`calculate` takes a pointer for each argument, with a count and a stride for a sum, then one for each result."""
    names, printer = parameters_of(calculation), Printer("x", "float64", "[1]", {})
    results = [lift(result) for result in calculation.function(*map(leaf, names))]
    parameters, body = [], ["only = tl.arange(0, 1)"]
    for name in names:
        if name in calculation.sums:
            parameters += [f"{name}_at", f"{name}_count", f"{name}_stride"]
            body += _add_up(name)
        else:
            parameters.append(f"{name}_at")
            body.append(f"{name}_value = tl.load({name}_at + only).to(tl.float64)")
    body += printer.assign(ordered(results), lambda symbol: f"{symbol.detail}_value")
    # Every warp must have read an argument before any warp replaces it.
    body.append("tl.debug_barrier()")
    for at, result in enumerate(results):
        parameters.append(f"result{at}")
        body.append(f"tl.store(result{at} + only, {printer.name(result)})")
    return module_text({f"calculate({', '.join(parameters)})": body})


def _add_up(name: str) -> Iterator[str]:
    yield f"total = tl.zeros([{_SHARES_AT_ONCE}], tl.float64)"
    yield f"done = {name}_count * 0"
    yield f"while done < {name}_count:"
    yield f"    share = done + tl.arange(0, {_SHARES_AT_ONCE})"
    yield f"    total += tl.load({name}_at + share * {name}_stride, share < {name}_count, 0.0)"
    yield f"    done += {_SHARES_AT_ONCE}"
    yield f"{name}_value = tl.sum(total, axis=0, keep_dims=True)"
