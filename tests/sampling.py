"""Chooses the cases of `make test`, a few from each table. `make test-exhaustive` has all the rest."""

import zlib
from collections import defaultdict

# Most of a case's time goes into compiling its kernels, so a table costs about as much as it has cases.
MOST_CASES = 4


def quick_cases(items):
    """The same in every process."""
    tables = defaultdict(list)
    for item in items:
        if not any(map(item.get_closest_marker, ("exhaustive", "skip"))):
            tables[item.nodeid.partition("[")[0]].append(item)
    return {item for cases in tables.values() for item in (cases if len(cases) == 1 else covering(cases))}


def covering(cases):
    """Each next case brings the most values that none before it had, such as a back end, a rule and a format."""
    cases = sorted(cases, key=lambda case: zlib.crc32(case.nodeid.encode()))
    unseen = {case: set(values_of(case)) for case in cases}
    chosen = []
    while len(chosen) < MOST_CASES and unseen[best := max(cases, key=lambda case: len(unseen[case]))]:
        chosen.append(best)
        unseen = {case: values - unseen[best] for case, values in unseen.items()}
    return chosen


def values_of(case):
    for name, value in case.callspec.params.items():
        yield name, value if isinstance(value, str | int | float) else id(value)
