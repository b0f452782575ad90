"""Folders in format 1, whose studies made one search, or several, and reran the best trials on fresh seeds."""

from collections.abc import Iterator, Mapping
from typing import Any

from steprule.compare.design.plan import differences
from steprule.compare.design.runs import EARLIER, Record
from steprule.compare.running.folder import Content
from steprule.compare.usercode.fingerprint import CONTENTS

_UNCHANGED_MEANING = ("task", "steps", "preset", "widen", "seed", "weight_decay", "decay_form")


def changes(stored: Content, wanted: Content, given: Mapping[str, Any], built_in: bool) -> Iterator[str]:
    """What the user has changed. Our own presets, tasks and ways of hashing may have changed too, and do not count."""
    compared = {key: wanted[key] for key in (*_UNCHANGED_MEANING, "tune", "code", "entrants")}
    compared |= {key: given[key] for key in ("trials", "searches", "seeds") if key in given}
    compared["code"] = stored["code"] if built_in else _without_contents(wanted["code"])
    compared["entrants"] = {name: _entrant(identity) for name, identity in wanted["entrants"].items()}
    before = stored | {"tune": {}, "entrants": {name: _entrant(own) for name, own in stored["entrants"].items()}}
    return differences(before, compared)


def answers(stored: Content, wanted: Content, given: Mapping[str, Any]) -> bool:
    """Whether a finished study has answered what is asked now. Unless a margin is given, its own stands."""
    asked = ["metric", "goal", "log_scale", *(["margin"] if "margin" in given else [])]
    return stored["entrants"].keys() == wanted["entrants"].keys() and all(stored[key] == wanted[key] for key in asked)


def as_tuning_data(record: Record) -> Record:
    return record | {"phase": EARLIER, "round": 0}


def _without_contents(hashes: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in hashes.items() if not name.endswith(CONTENTS)}


def _entrant(identity: Content) -> Content:
    """The part of an entrant's identity, in either format, that only the user can change."""
    if "convention" not in identity:
        return identity  # the hashes of the files that define it
    optimizer = identity["optimizer"]
    if isinstance(optimizer, dict):
        # Format 1 hashed a rule together with the private attributes of its class.
        optimizer = _without_contents(optimizer) | {"definition": None}
    space = {} if identity.get("space follows the preset") else identity["space"]
    ranges = {name: span[:3] for name, span in space.items()}
    return {"optimizer": optimizer, "space": ranges} | {key: identity[key] for key in ("convention", "settings")}
