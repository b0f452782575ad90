"""Triton builds every kernel for real targets, which needs no GPU."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import ELEMENTWISE, NAMES

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton has no build for this platform")
TARGETS = ("sm_70", "sm_75", "sm_80", "sm_90", "gfx942", "gfx1100")
FORMATS = [("float64", "float64"), ("float32", "bfloat16"), ("float16", "float32"), ("bfloat16", "int8")]
# Rules and formats are traced apart, so each rule takes a format and a target in turn. 8-bit state is slow to compile.
IN_TURN = [
    *((name, *FORMATS[at % 3], "update", TARGETS[(at + at // 6) % 6]) for at, name in enumerate(ELEMENTWISE)),
    ("SGD", "float32", "int8", "update", "sm_75"),
    ("Muon", "float32", "float32", "update", "gfx942"),
    ("Adafactor", "float32", "float32", "update", "sm_90"),
    ("AdamW", "float32", "float32", "update", "sm_90"),
    ("AdamW", "bfloat16", "int8", "update", "sm_90"),
    ("AdamW", "bfloat16", "float32", "measurement", "sm_90"),
    ("AdamW", "float32", "float32", "accumulation", "sm_80"),
]


def check(cases):
    here = Path(__file__).parent
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(here.parent), environment.get("PYTHONPATH", "")])
    command = [sys.executable, here / "compiling.py", json.dumps(cases)]
    results = json.loads(subprocess.check_output(command, env=environment))
    assert len(results) >= len(cases) and any(result["tiles"] for result in results) == ("sm_" in str(cases))
    for result in results:
        name, weights, _, _, target = result["case"]
        assert target in result["text"], result
        assert not any(result.get("long divisions", ())), result
        for tile in result["tiles"]:
            assert all(np.array(tile["wide"]) >= tile["needed"]) and (tile["may_wait"] or not tile["barriers"]), result
        if name in ("AdamW", "Adafactor") and weights != "float64" and target == "sm_90":
            registers, spilled = result["resources"]
            assert registers <= 128 and not spilled, result


def test_aligned_arrays_get_wide_accesses_and_plain_formats_no_barrier():
    check([("AdamW", "bfloat16", "float32", "update", "sm_90")])


@pytest.mark.exhaustive
def test_so_it_is_for_each_rule_format_and_target():
    check(IN_TURN)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_rule_and_format_compiles(target):
    formats = [*FORMATS, ("float32", "float32")]
    check([(name, *storage, "update", target) for name in (*NAMES, "FACTORED", "ANCHORED") for storage in formats])
