"""Cuts a graph at its totals, into passes that a kernel can each run in one loop.

A total is known only once a loop has ended. So an early pass adds it up into scratch memory, and later passes load it
from there and recompute whatever else they need. Only the last stage writes weights and state.

For example, `p' = p - g / sqrt(mean(g * g, over="rows"))` becomes three stages of one pass each:

    over the elements:  scratch 0 += g * g, for each row
    over the rows:      scratch 1 = 1 / sqrt(scratch 0 / columns)
    over the elements:  p' = p - g * scratch 1

Each scratch array is filled one stage after the latest of those that it is made from.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from steprule.graph.leaves import INDEX, Array, Stores
from steprule.graph.shapes import BLOCK, COLUMN, ELEMENT, MATRIX, ROW, TENSOR, Varies
from steprule.graph.symbols import Symbol, lift, ordered, with_args


class Axis(NamedTuple):
    """The axis along which `fine` values vary and `coarse` ones do not, such as that from ELEMENT to ROW."""

    fine: Varies
    coarse: Varies


class Pass:
    """One loop over a tensor's elements, or over its rows, columns or matrices, as `domain` says.

    Its `head` runs first, once for the tensor and in float64. That stores the `counters`, and gives the `scalars` that
    the loop reads. The loop runs the `body`, and only if `active`. It writes the `stores`, and adds each of the
    `totals` up into its array.
    """

    def __init__(self, domain: Varies, active: Symbol, stores: Stores, totals: Stores) -> None:
        self.domain, self.active, self.totals = domain, active, totals
        self.counters = {array: value for array, value in stores.items() if array.varies is TENSOR}
        self.stores = {array: value for array, value in stores.items() if array.varies is not TENSOR}
        self.outputs = [*self.stores.values(), *totals.values()]
        self.body = [symbol for symbol in ordered(self.outputs) if symbol.varies]
        self.readers = Counter([*(arg for symbol in self.body for arg in symbol.args), *self.outputs])
        self.scalars = [symbol for symbol in self.readers if not symbol.varies and symbol.op != "constant"]
        self.head = ordered([active, *self.counters.values(), *self.scalars])

        self.loads: list[Array] = [symbol.detail for symbol in self.body if isinstance(symbol.detail, Array)]
        # Arrays with fewer numbers than the loop has turns, each of which serves several turns.
        self.broadcast = [array for array in self.loads if array.varies not in (domain, BLOCK)]
        self.tensor_totals = [array for array in totals if array.varies is TENSOR]
        self.axis_totals = [array for array in totals if array.varies is not TENSOR]
        self.has_blocks = any(symbol.varies is BLOCK for symbol in self.body)
        self.needs_index = INDEX in set(self.body)
        # Symbols are interned, so equal keys mean equal code.
        self.key = (domain, tuple(stores), tuple(totals), *map(id, (active, *stores.values(), *totals.values())))

    def axis_to(self, array: Array) -> Axis:
        """For an array that this pass broadcasts, or adds up into."""
        return Axis(self.domain, array.varies)


# Passes that do not depend on each other's totals. Between two stages, shards add their totals together.
Stage = list[Pass]


def cut(stores: Stores, active: Symbol, precision: str, call_input: Stores) -> list[Stage]:
    """If there is a `call_input`, the last stage opens with a pass that stores it. The call follows that pass."""
    cutter = _Cutter(precision)
    call_input = {array: cutter.as_seen_from(ELEMENT, value) for array, value in call_input.items()}
    last: dict[Varies, Stores] = defaultdict(dict)
    for array, value in stores.items():
        domain = ELEMENT if array.varies is BLOCK else array.varies
        last[domain][array] = cutter.as_seen_from(domain, value)
    counters = last.pop(TENSOR, {})
    # A pass may read the old values of coarser arrays, so those are written after it, and counters last of all.
    domains = [domain for domain in (ELEMENT, ROW, COLUMN) if domain in last]
    last[domains[-1]] |= counters
    final = [Pass(ELEMENT, active, call_input, {})] if call_input else []
    final += [Pass(domain, active, last[domain], {}) for domain in domains]
    return [*cutter.early_stages(active), final]


class _Scratch(NamedTuple):
    """How one scratch array is filled."""

    stage: int
    domain: Varies
    value: Symbol
    is_total: bool


class _Cutter:
    def __init__(self, precision: str) -> None:
        self._precision = precision
        self._scratch: dict[Array, _Scratch] = {}
        self._seen: dict[tuple[Varies, int], Symbol] = {}

    def as_seen_from(self, domain: Varies, symbol: Symbol) -> Symbol:
        """`symbol`, with a load from scratch in place of whatever a pass over `domain` does not compute itself."""
        key = (domain, id(symbol))
        if key not in self._seen:
            self._seen[key] = self._rewritten(domain, symbol)
        return self._seen[key]

    def _rewritten(self, domain: Varies, symbol: Symbol) -> Symbol:
        if domain is ELEMENT and symbol.varies in (MATRIX, ROW, COLUMN):
            return self._computed_ahead(symbol)
        if symbol.op == "total":
            (term,) = symbol.args
            return self._save(term.varies, self.as_seen_from(term.varies, term), symbol.varies)
        # A tensor's values are the same from every domain, which keeps each total to one scratch array.
        args = (self.as_seen_from(domain if arg.varies else TENSOR, arg) for arg in symbol.args)
        return with_args(symbol, args)

    def _computed_ahead(self, symbol: Symbol) -> Symbol:
        """A row's or column's value is computed once, not for each element. A matrix's goes by way of its rows."""
        domain = ROW if symbol.varies is MATRIX else symbol.varies
        value = self.as_seen_from(domain, symbol)
        if value.op == "leaf" and value.varies is domain:
            return value
        loaded = self._save(domain, lift(value), domain)
        return loaded != 0 if symbol.kind == "bool" else loaded

    def _save(self, domain: Varies, value: Symbol, varies: Varies) -> Symbol:
        """Has a pass over `domain` store `value`, or add it up if `varies` is coarser. Gives the load of the result."""
        for array, scratch in self._scratch.items():
            if scratch.value is value and (scratch.domain, array.varies) == (domain, varies):
                return array.load()
        needed = (self._scratch.get(symbol.detail) for symbol in ordered([value]) if symbol.op == "leaf")
        stage = max((scratch.stage + 1 for scratch in needed if scratch), default=0)
        array = Array(f"scratch {len(self._scratch)}", "float64" if varies is TENSOR else self._precision, varies)
        self._scratch[array] = _Scratch(stage, domain, value, is_total=varies is not domain)
        return array.load()

    def early_stages(self, active: Symbol) -> list[Stage]:
        work: dict[int, dict[Varies, tuple[Stores, Stores]]] = defaultdict(dict)
        for array, scratch in self._scratch.items():
            stores, totals = work[scratch.stage].setdefault(scratch.domain, ({}, {}))
            (totals if scratch.is_total else stores)[array] = scratch.value
        return [[Pass(domain, active, *parts) for domain, parts in work[stage].items()] for stage in sorted(work)]
