"""Parameters that are stepped by the framework's own operations."""

from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter, methodcaller

import numpy as np

from steprule.backends.arrays.batched import BatchedLoop
from steprule.backends.arrays.device import Device
from steprule.backends.arrays.eager import EagerLoop
from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.library import ArrayLibrary, Tensor
from steprule.backends.arrays.recipes import Recipe, Recipes
from steprule.backends.arrays.scalars import Formula, Leaves, differing_in
from steprule.backends.launcher import Controls, Scalar
from steprule.engine.allocation import check_memory
from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.inputs import Group, StepInputs, naming
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.gradients import Handling, fit_gradient
from steprule.engine.planning.teams import Team, in_teams, merged
from steprule.engine.planning.watch import Watch
from steprule.graph.leaves import EXTENTS, GRAD_ADDRESS, POSITION, Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK, TENSOR
from steprule.graph.symbols import Symbol
from steprule.program import CONTROLS, Program

# The arrays of several parameters, by key.
Columns = dict[str, list[Tensor]]
_item = methodcaller("item")
_signature = attrgetter("shape", "dtype", "device")


class _Runner:
    """What runs one pass. `numbers` are the arrays with one number for the tensor that its head reads."""

    def __init__(self, library: ArrayLibrary, device: Device | None, program: Program, each: Pass) -> None:
        self._library, self._precision, self.needs_grad = library, program.precision, program.needs_grad(each)
        self._head, self._formulas = [each.active, *each.counters.values()], dict[Leaves, Formula]()
        self.numbers = {symbol: symbol.detail.key for symbol in each.head if isinstance(symbol.detail, Array)}
        self.needs_facts = not {POSITION, *EXTENTS.values()}.isdisjoint(each.head)
        self._recipes = Recipes(each, program.precision, program.never_negative, None)
        self._each, self._loops = each, dict[Recipe | None, EagerLoop]()
        if device:
            fused = device.fused_step(program) if each is program.update[-1][-1] else None
            self.batched = BatchedLoop(device, each, program.precision, program.never_negative, fused)

    def head(self, known: dict[Symbol, Scalar], differing: Leaves, keep_history: bool) -> Sequence[Scalar]:
        """Whether the loop is active, and then the counters."""
        if keep_history:
            return Evaluator(self._head)(self._library, "float64", known)
        if differing not in self._formulas:
            self._formulas[differing] = Formula(self._head, differing)
        return self._formulas[differing](known)

    def whole_loop(self, known: dict[Symbol, Scalar], keep_history: bool) -> EagerLoop:
        """It adds the scalars that the loop reads to `known`. Autograd needs the pass as it was written."""
        if keep_history:
            recipe = None
            Evaluator(self._each.scalars)(self._library, "float64", known)
        else:
            recipe, values = self._recipes.suited_to(known)
            known.update(zip(recipe.scalars, values, strict=True))
        if recipe not in self._loops:
            self._loops[recipe] = EagerLoop(self._library, recipe.each if recipe else self._each, self._precision)
        return self._loops[recipe]


class ArrayBatch:
    handles_gradients = True

    def __init__(self, host: Host, entries: list[Entry]) -> None:
        self._host, self.entries, self.program = host, entries, entries[0].route.program
        self._params, self._states = [entry.param for entry in entries], [entry.state for entry in entries]
        self._indices = [entry.index for entry in entries]
        self._is_wrapped = any(host.arrays.local(param) is not param for param in self._params)
        self._unwrapped = [at for at, entry in enumerate(entries) if entry.handling is Handling.UNWRAPPED]
        self._settings = [setting.load() for setting in self.program.table.settings]
        self._scratch = {array.key: [entry.scratch[array.key] for entry in entries] for array in self.program.scratch}
        self._runners: dict[Pass, _Runner] = {}

        columns = self._weights_and_state()
        # A weight that has moved may now overlap another, and must then be stepped apart from it.
        self._watch = Watch(host, list(chain(*columns.values())), pinned=len(entries))
        devices = list(map(host.arrays.library.device_of, columns[self.program.weight.visible.key]))
        self._device, columns = next(filter(None, devices), None), columns | self._scratch
        self._own_flatness = [self._is_flat(at, columns) if devices[at] else None for at in range(len(entries))]
        # These follow the gradients. Teams are by whether a pass needs those.
        self._gradient_watch: Watch | None = None
        self._has_gradient: list[bool] = []
        self._flatness: list[bool | None] = []
        self._teams: dict[bool, list[Team]] = {}
        # These three last for one step.
        self._columns: Columns = {}
        self._live_groups: Sequence[Group] = ()
        self._totals: dict[Array, float] = {}

    def _weights_and_state(self) -> Columns:
        """Local arrays. Raises KeyError if some state has gone."""
        columns = {self.program.weight.visible.key: self._params}
        for array in self.program.kept:
            columns[array.key] = list(map(itemgetter(array.key), self._states))
        if self._is_wrapped:
            return {key: list(map(self._host.arrays.local, column)) for key, column in columns.items()}
        return columns

    def _is_flat(self, at: int, columns: Columns) -> bool | None:
        program, entry, device = self.program, self.entries[at], self._device
        if not device or entry.handling is Handling.LAZY_ROWS:
            return None
        arrays = (array for array in (program.weight.visible, *program.kept, *program.scratch) if array.varies)
        order = entry.route.geometry.order
        return entry.route.geometry.size > 0 and all(
            device.is_flat(columns[array.key][at], None if array.varies is BLOCK else order) for array in arrays
        )

    def take_gradients(self, inputs: StepInputs, grads: list[Tensor | None]) -> bool:
        """It checks weights and state as well, so that no operation can fail with the step half done."""
        try:
            columns = self._weights_and_state()
        except KeyError:
            return False
        is_same = all(map(is_, map(inputs.params.__getitem__, self._indices), self._params))
        if not (is_same and self._watch.holds(list(chain(*columns.values())))):
            return False
        given = list(map(grads.__getitem__, self._indices))
        for index in self._indices:
            grads[index] = None
        local = self._as_last_time(given) or self._examined(given)
        if local is None:
            return False
        self._live_groups, self._columns = inputs.groups, {**columns, **self._scratch, self.program.grad.key: local}
        return True

    def _as_last_time(self, given: list[Tensor | None]) -> list[Tensor | None] | None:
        """The local gradients, if they look like the last ones that were examined."""
        if not self._gradient_watch or list(map(is_not, given, repeat(None))) != self._has_gradient:
            return None
        local = given.copy()
        for at in self._unwrapped:
            if given[at] is not None:
                local[at] = self._host.gradients.dense(self._params[at], given[at])
        return local if self._gradient_watch.holds(list(compress(local, self._has_gradient))) else None

    def _examined(self, given: list[Tensor | None]) -> list[Tensor | None] | None:
        """The local gradients, unless they need a new plan."""
        host, local, flatness = self._host, given.copy(), self._own_flatness.copy()
        self._gradient_watch, has_gradient = None, [grad is not None for grad in given]
        for at, entry in compress(enumerate(self.entries), has_gradient):
            local[at] = self._fitted(entry, given[at], _signature(entry.param))
            if host.arrays.dtype(local[at]) != self.program.grad_dtype:
                return None
            if self._device and flatness[at]:
                flatness[at] = self._device.is_flat(local[at], entry.route.geometry.order)
        if (has_gradient, flatness) != (self._has_gradient, self._flatness):
            self._has_gradient, self._flatness, self._teams = has_gradient, flatness, {}
        if all(
            x is y or entry.handling is Handling.UNWRAPPED
            for x, y, entry in zip(local, given, self.entries, strict=True)
        ):
            self._gradient_watch = Watch(host, list(compress(local, has_gradient)))
        return local

    def _fitted(self, entry: Entry, grad: Tensor, weight_signature: object) -> Tensor:
        with naming(entry.name):
            if self._is_wrapped or not self._host.gradients.is_ordinary(grad) or _signature(grad) != weight_signature:
                return fit_gradient(self._host, entry.param, grad)
            # Other strides than the weight's need no copy.
            check_memory(self._host.arrays, grad, written=False)
            return grad

    def release(self) -> None:
        self._columns = {}

    def totals(self, each: Pass) -> Sequence[Scalar]:
        return [self._totals[array] for array in each.tensor_totals]

    def run(self, each: Pass, groups: GroupTable, controls: Controls) -> None:
        if each not in self._runners:
            self._runners[each] = _Runner(self._host.arrays.library, self._device, self.program, each)
        runner, settings = self._runners[each], groups.on_host().tolist()
        self._totals = dict.fromkeys(each.tensor_totals, 0.0)
        known_to_all = dict(zip(CONTROLS, map(float, controls), strict=True))
        for team in self._teams.get(runner.needs_grad) or self._make_teams(runner.needs_grad, groups):
            group = team.entries[0].group
            known = known_to_all | dict(zip(self._settings, settings[group], strict=False))
            known[GRAD_ADDRESS] = float(self._has_gradient[team.places[0]])
            self._run_team(each, team, known, bool(groups.settings[group].get("differentiable")))

    def _make_teams(self, needs_grad: bool, groups: GroupTable) -> list[Team]:
        are_flat = {
            at: None if groups.settings[entry.group].get("differentiable") else self._flatness[at]
            for at, entry in enumerate(self.entries)
            if self._has_gradient[at] or not needs_grad
        }
        self._teams[needs_grad] = in_teams(self.entries, are_flat, self._has_gradient)
        return self._teams[needs_grad]

    def _run_team(self, each: Pass, team: Team, shared: dict[Symbol, Scalar], keep_history: bool) -> None:
        runner, columns = self._runners[each], team.own(self._columns)
        known = {**shared, **team.facts} if runner.needs_facts else shared.copy()
        for symbol, key in runner.numbers.items():
            has_history = keep_history and columns[key][0].requires_grad
            known[symbol] = columns[key][0].clone() if has_history else merged(list(map(_item, columns[key])))
        if keep_history:
            known |= self._settings_with_history(self._live_groups[team.entries[0].group])
        differing = differing_in(known)
        active, *values = runner.head(known, differing, keep_history)
        if isinstance(active, np.ndarray) and active.any() != active.all():
            for is_member in (active, ~active):
                self._run_team(each, team.subset(is_member), shared, keep_history)
            return
        if active[0] if isinstance(active, np.ndarray) else active:
            if team.cohort:
                for array, totals in runner.batched.run(team.cohort, columns, known, differing).items():
                    self._add_totals(array, columns, totals.tolist())
            else:
                counters = {array.key for array in self.program.kept if array.varies is TENSOR}
                local = {key: column for key, column in columns.items() if key not in counters}
                self._run_loop(each, team.entries, local, known, keep_history)
        for array, value in zip(each.counters, values, strict=True):
            self._set_numbers(columns[array.key], value)

    def _add_totals(self, array: Array, columns: Columns, totals: list[float]) -> None:
        if array.key in self._scratch:
            self._set_numbers(columns[array.key], merged(totals))
        else:
            self._totals[array] += sum(totals)

    def _set_numbers(self, numbers: list[Tensor], value: Scalar) -> None:
        if isinstance(value, float):
            self._host.state.set_counters(numbers, value)
        elif isinstance(value, np.ndarray):
            assert self._device
            self._device.set_numbers(numbers, value)
        else:
            # It carries autograd's history.
            self._host.arrays.assign(numbers[0], value)

    def _settings_with_history(self, group: Group) -> dict[Symbol, Tensor]:
        lengths, found = self.program.variant.rule.numbers, {}
        for setting in self.program.table.settings:
            if setting.name in group:
                value = group[setting.name][setting.part] if lengths[setting.name] else group[setting.name]
                if getattr(value, "requires_grad", False):
                    found[setting.load()] = value.reshape(())
        return found

    def _run_loop(
        self, each: Pass, entries: list[Entry], columns: Columns, known: dict[Symbol, Scalar], keep_history: bool
    ) -> None:
        """On one entry, whole."""
        (entry,), arrays = entries, {key: x for key, (x,) in columns.items()}
        if keep_history:
            # Autograd must not link this step's scratch values to the last step's.
            for key in entry.scratch.keys() & {array.key for array in each.stores}:
                arrays[key] = self._replace_scratch(entry, key, arrays[key].detach().clone())
        loop = self._runners[each].whole_loop(known, keep_history)
        for array, total in loop.run(arrays, arrays, known, entry.route.geometry.order, keep_history).items():
            if keep_history and array.key in self._scratch:
                self._replace_scratch(entry, array.key, total)
            elif array.varies is TENSOR:
                self._add_totals(array, columns, [total.item()])
            else:
                self._host.arrays.assign(arrays[array.key], total.reshape(arrays[array.key].shape))

    def _replace_scratch(self, entry: Entry, key: str, value: Tensor) -> Tensor:
        entry.scratch[key] = self._scratch[key][self._indices.index(entry.index)] = value
        return value
