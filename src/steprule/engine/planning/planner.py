"""Goes through the parameters one by one, in Python. This is the slow, thorough check that a plan starts from."""

from collections import ChainMap
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from weakref import WeakValueDictionary

import numpy as np

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import check_memory, filled_for
from steprule.engine.ema import count_from_the_others
from steprule.engine.geometry import overlapping
from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.inputs import ParamState, Place, State, StepInputs, naming, parameter_name
from steprule.engine.planning import lazy_rows
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.gradients import GradientForm, Handling, dense_form
from steprule.engine.planning.plan import Plan
from steprule.engine.planning.precedents import Look, Precedents
from steprule.engine.planning.routing import Programs, choose_route
from steprule.engine.planning.seeds import draw_seeds
from steprule.engine.state.fitting import compactable_keys, fit_state
from steprule.engine.state.sharing import WorkingCopy
from steprule.graph.shapes import TENSOR
from steprule.program import STEP
from steprule.storage.noise import SEED
from steprule.storage.weights import REMAINDER


class Planner:
    """`first` is the first parameter's place, which is not the origin if these are part of a larger optimizer."""

    def __init__(self, host: Host, programs: Programs, groups: GroupTable, first: Place) -> None:
        self._host, self._programs, self._groups, self._first = host, programs, groups, first
        # By position. Only hints: they say what to expect of a gradient that is absent just now.
        self._forms: dict[int, GradientForm] = {}
        # By their identity and their weight's dtype, which gives their bits a meaning.
        self._remainders: WeakValueDictionary[tuple[int, str], Tensor] = WeakValueDictionary()
        self._precedents, self._precedents_version = Precedents(host), groups.version
        # The keys of the state that the last plan brought into being.
        self.created: list[Hashable] = []

    def plan(self, inputs: StepInputs, former: Plan | None) -> Plan:
        """What still holds of the `former` plan needs no check. State changes only once all the rest has passed."""
        unchanged = former.unchanged_entries(inputs) if former and former.is_for(self._groups, inputs) else {}
        if self._groups.version is not self._precedents_version:
            self._precedents.forget()
            self._precedents_version = self._groups.version
        places, key_of, start = list(inputs.places()), self._host.state.key, self._first.position
        first_indices = {id(param): index for index, param in reversed(list(enumerate(inputs.params)))}
        duplicates = [index for index, param in enumerate(inputs.params) if first_indices[id(param)] != index]
        olds = {
            index: inputs.state.get(key_of(start + places[index].position, inputs.params[index])) or {}
            for index in sorted(set(first_indices.values()) - unchanged.keys())
        }
        with_grad = [index for index in olds if inputs.grads[index] is not None]
        cases = [(places[at].group, inputs.params[at], inputs.grads[at], olds[at]) for at in with_grad]
        looks = dict(zip(with_grad, self._precedents.looks(cases), strict=True))

        examined = (self._examine(inputs, index, places[index], old, looks.get(index)) for index, old in olds.items())
        new_states = list(filter(None, examined))
        entries = sorted([*unchanged.values(), *(entry for entry, _ in new_states)], key=attrgetter("index"))
        self._separate_overlapping(entries)
        if self._groups.averaged:
            count_from_the_others(inputs.state, ((olds[entry.index], new) for entry, new in new_states))
        for entry, new in new_states:
            if new is olds[entry.index]:
                entry.state = new
            else:
                self._install(entry, new, inputs.state)
            self._make_scratch(entry)
        self._give_seeds([entry for entry in entries if entry.route.program.has_seed], inputs)
        return Plan(self._host, self._groups, inputs, entries, duplicates, former)

    def _give_seeds(self, entries: list[Entry], inputs: StepInputs) -> None:
        # Before there are gradients, the weights may not be the ones that will be trained.
        if entries and inputs.has_gradients():
            draw_seeds(self._host, entries, inputs.grads)
        for entry in entries:
            entry.noise_seed = int(entry.state[SEED])

    def remove_created(self, state: State) -> None:
        """After a step that did not happen. SGD would take a buffer of zeros for one that has had its first step."""
        while self.created:
            del state[self.created.pop()]

    def compact(self, entry: Entry, state: State) -> None:
        """Turns edited state back into 8 bits. The entry's plan is then out of date."""
        entry.route.program = entry.compact_program or entry.route.program
        self._install(entry, self._new_state(entry, state[self._host.state.key(entry.position, entry.param)]), state)

    def _examine(
        self, inputs: StepInputs, index: int, place: Place, old: ParamState, look: Look | None
    ) -> tuple[Entry, ParamState] | None:
        """A parameter's entry and its new state, or None if it stays out of the plan."""
        param, grad, first = inputs.params[index], inputs.grads[index], self._first
        if grad is None and not old and place.position not in self._forms:
            return None
        name = parameter_name(inputs.groups[place.group], first.group + place.group, first.in_group + place.in_group)
        if grad is None:
            return self._examine_without_gradient(param, name, index, place, old)
        if route := self._precedents.route_for(look, param):
            self._forms[place.position] = GradientForm(route.program.grad_dtype)
            entry = Entry(param, name, index, first.position + place.position, place.group, route, Handling.AS_GIVEN)
            is_ready = old and not (route.program.hides_step or route.program.weight.remainder)
            return entry, old if is_ready else self._new_state(entry, old)
        with naming(name):
            self._forms[place.position] = self._form_of(param, grad, place.group)
            entry = self._entry(param, name, index, place)
            new = self._new_state(self._as_floats_if_edited(entry, old), old)
        self._precedents.remember(look, entry, old, new)
        return entry, new

    def _examine_without_gradient(
        self, param: Tensor, name: str, index: int, place: Place, old: ParamState
    ) -> tuple[Entry, ParamState] | None:
        """As in torch, nothing is asked of a parameter until it has a gradient. It stays in the plan if it can."""
        with suppress(ValueError):
            entry = self._entry(param, name, index, place)
            if old or not entry.route.program.kept:
                new = self._new_state(self._as_floats_if_edited(entry, old), old)
                # With no count in the state, a new buffer would pass for one that has had its first step.
                if not entry.route.program.hides_step or new[STEP.key]:
                    return entry, new
        return None

    def _form_of(self, param: Tensor, grad: Tensor, group: int) -> GradientForm:
        if lazy_rows.applies(self._host, self._groups.settings[group], grad):
            return lazy_rows.form_of(self._host, param, grad)
        return dense_form(self._host, param, grad)

    def _entry(self, param: Tensor, name: str, index: int, place: Place) -> Entry:
        host, group, form = self._host, place.group, self._forms.get(place.position, GradientForm())
        if form.handling is Handling.LAZY_ROWS and not self._groups.settings[group]["lazy"]:
            form = GradientForm(form.dtype, Handling.FITTED)
        if form.handling is Handling.AS_GIVEN and host.gradients.may_hide_sign(param):
            form = GradientForm(form.dtype, Handling.UNWRAPPED)
        variant, settings = self._groups.variants[group], self._groups.settings[group]
        route = choose_route(host, self._programs, param, variant, settings, form)
        check_memory(host.arrays, host.arrays.local(param), written=True)
        return Entry(param, name, index, self._first.position + place.position, group, route, form.handling)

    def _as_floats_if_edited(self, entry: Entry, old: ParamState) -> Entry:
        """Floats that the user has written over 8-bit state take their next step as floats, and are then `compact`ed.

        8 bits cannot hold every edit, such as a first moment over a second moment of zero.
        """
        program = entry.route.program
        edited = [key for key in compactable_keys(program) if key in old]
        if program.state_dtype == "int8" and edited:
            if any(self._host.state.is_shared(old[key]) for key in edited):
                raise ValueError("its state is in shared memory, and would leave it to become 8-bit state")
            entry.compact_program = program
            twin = replace(program, state_dtype=program.precision, keeps_counting=STEP in program.kept)
            entry.route.program = self._programs.interned(twin)
        return entry

    def _new_state(self, entry: Entry, old: ParamState) -> ParamState:
        # A remainder that was made for the other 16-bit dtype is discarded.
        other_dtype = "float16" if entry.route.program.weight_dtype == "bfloat16" else "bfloat16"
        if (id(old.get(REMAINDER)), other_dtype) in self._remainders:
            old = {**old, REMAINDER: None}
        route = entry.route
        return fit_state(self._host, route.program, route.path, entry.param, old, self._groups.settings[entry.group])

    def _separate_overlapping(self, entries: list[Entry]) -> None:
        """Weights that share memory are stepped one after another, as torch's loop does."""
        arrays = self._host.arrays
        places = [arrays.place(arrays.local(entry.param)) for entry in entries]
        starts = np.array([place or 0 for place in places], np.int64)
        spans = np.array([entry.span if place else 0 for entry, place in zip(entries, places, strict=True)], np.int64)
        for at in overlapping(starts, spans):
            entry = entries[at]
            entry.route.path, entry.route.reason = "array", "its memory meets another parameter's"
            entry.shares_memory = True

    def _install(self, entry: Entry, new: ParamState, state: State) -> None:
        """Puts the new state in the place of the old, inside the same dict."""
        key = self._host.state.key(entry.position, entry.param)
        old = state.get(key) or {}
        if REMAINDER in new:
            self._remainders[id(new[REMAINDER]), entry.route.program.weight_dtype] = new[REMAINDER]
        private = self._take_private(entry, old, new)
        if new or key in state:
            if all(value is None for value in old.values()):
                self.created.append(key)
            entry.state = state.setdefault(key, {})
            entry.state.update(new)
            for stale in entry.state.keys() - new.keys():
                del entry.state[stale]
        if private:
            entry.state = ChainMap(private, entry.state)

    def _take_private(self, entry: Entry, old: ParamState, new: ParamState) -> ParamState:
        """Removes from `new` what the kernel needs but the user must not see, and gives that."""
        program, private = entry.route.program, {}
        # On a GPU the host does not learn of a skipped first step, so there the count must last.
        if program.hides_step and entry.route.path != "gpu" and STEP.key not in old:
            private[STEP.key] = new.pop(STEP.key)
        if not old:
            return private
        for name in (STEP.key, *(slot.key for slot in program.variant.rule.state.values())):
            # An array that other processes see stays in the state, even if the kernel needs a converted copy.
            if name in new and new[name] is not old.get(name) and self._host.state.is_shared(old.get(name)):
                private[name], new[name] = new[name], old[name]
                entry.working_copies.append(WorkingCopy(self._host.arrays, old, name, private[name]))
        return private

    def _make_scratch(self, entry: Entry) -> None:
        host, program = self._host, entry.route.program
        if not program.scratch:
            return
        weight = host.arrays.local(entry.param)
        # A call's array is part of a stack, which the plan makes.
        for array in program.scratch[:-1] if program.matrix_call else program.scratch:
            if array.varies is TENSOR:
                entry.scratch[array.key] = host.state.counter(0.0, weight, entry.route.path)
            else:
                entry.scratch[array.key] = filled_for(host.arrays, array, weight, 0.0)
