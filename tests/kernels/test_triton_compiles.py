"""Triton builds every kernel for real targets, which needs no GPU."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support import NAMES, python

COMPILE = r"""
import json, re, subprocess, tempfile, triton, reducing
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from steprule import RULES
from steprule.backends.triton.calculation import calculation_text
from steprule.backends.triton.launcher import OPTIONS, load_kernels
from steprule.backends.triton.source import TritonSource
from steprule.backends.triton.tiles import THREADS, tiles_for
from steprule.engine.calculations import ADD_SQUARES, ADMIT, CLIP
from steprule.graph.shapes import ELEMENT
from steprule.program import Program
from steprule.storage.bits import ITEM_BYTES


def type_of(name):
    if name in ("table", "scalars", "chunks", "first_chunks"):
        return "*i64"
    return "i32" if name.endswith(("tensors", "_width", "_count", "_stride")) else "*fp64"


def compiled(text, capability):
    kernels = {name: each for name, each in vars(load_kernels(text)).items() if hasattr(each, "arg_names")}
    for name in kernels.keys() - {"power"}:
        source = ASTSource(kernels[name], {each: type_of(each) for each in kernels[name].arg_names})
        yield name, triton.compile(source, target=GPUTarget("cuda", capability, 32), options=OPTIONS)


def resources(kernel):
    with tempfile.TemporaryDirectory() as folder:
        with open(path := folder + "/kernel.cubin", "wb") as file:
            file.write(kernel.asm["cubin"])
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return [int(number) for number in re.search(r"REG:(\d+) STACK:(\d+)", text).groups()]


def wide_bytes(ptx, verb):
    accesses = re.findall(verb + r"\.global\.(?:v(\d)\.)?b(\d+)", ptx)
    return sum(size for lanes, bits in accesses if (size := int(lanes or 1) * int(bits) // 8) >= 8)


results = []
for calculation in (ADMIT, ADD_SQUARES, CLIP):
    for capability in (80, 90):
        assert dict(compiled(calculation_text(calculation), capability))
for name, weights, state, part, capability in CASES:
    rule = RULES.get(name.lower()) or getattr(reducing, name)
    variant = rule.variant(rule.settings("torch", {"momentum": 0.9}))
    program = Program(variant, weights, weights, state, state == "int8", part == "accumulation")
    for each in sum(program.update, []) if part == "update" else [getattr(program, part)]:
        sweep = dict(compiled(TritonSource(program, each).text(), capability)).get("sweep")
        if sweep and each.domain is ELEMENT and not each.axis_totals:
            ptx = sweep.asm["ptx"]
            loops = [loop for _, loop in re.findall(r"^(\$L__BB\w+):(.*?)bra\s+\1;", ptx, re.S | re.M)]
            tiles = tiles_for(program, each)
            result = {"case": [name, weights, state, part], "resources": resources(sweep), "wide": [], "needed": []}
            for tile, loop in zip(tiles[:-1], loops):
                result["wide"].append([wide_bytes(loop, "ld"), wide_bytes(loop, "st")])
                # Four bytes of 8-bit remainder look like one float.
                wide = [array for array, size in tile.wide.items() if size >= 8]
                moved = [sum(ITEM_BYTES[a.dtype] for a in wide if a in some) for some in (each.loads, each.stores)]
                result["needed"].append([size * tile.length // THREADS for size in moved])
            if not each.has_blocks:
                result["barriers"] = {tile.name: loop.count("bar.sync") for tile, loop in zip(tiles, loops)}
            results.append(result | {"loops": [len(loops), len(tiles)], "target": f"sm_{capability}" in ptx})
print(json.dumps(results))
"""

FORMATS = [("float64", "float64"), ("float32", "bfloat16"), ("float16", "float32"), ("bfloat16", "int8")]
# Rules and formats are traced apart, so each rule takes one format in turn, and both targets see every format.
QUICK = [
    *((name, *FORMATS[at % 4], "update", (80, 90)[at // 4 % 2]) for at, name in enumerate(NAMES)),
    ("ANCHORED", "bfloat16", "int8", "update", 90),
    ("AdamW", "float32", "float32", "update", 90),
    ("AdamW", "bfloat16", "float32", "update", 90),
    ("AdamW", "bfloat16", "int8", "update", 90),
    ("AdamW", "bfloat16", "float32", "measurement", 90),
    ("AdamW", "float32", "float32", "accumulation", 80),
]
EVERY = [
    (name, *storage, "update", capability)
    for name in (*NAMES, "FACTORED", "ANCHORED")
    for storage in [*FORMATS, ("float32", "float32")]
    for capability in (80, 90)
]


@pytest.mark.skipif(not find_spec("triton"), reason="Triton has no build for this platform")
@pytest.mark.parametrize("cases", [QUICK, pytest.param(EVERY, marks=pytest.mark.slow)], ids=["quick", "every"])
def test_aligned_arrays_get_wide_accesses_and_plain_formats_no_barrier(cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    results = json.loads(python(f"CASES = {cases}\n{COMPILE}", env=environment, cwd=Path(__file__).parents[1]))
    assert len(results) >= len(cases)
    for result in results:
        # The compiler may unroll a short loop into two.
        assert result["target"] and result["loops"][0] >= result["loops"][1], result
        assert all(np.ravel(result["wide"]) >= np.ravel(result["needed"])), result
        # Threads trade a misaligned weight's elements, so that their narrow stores still lie side by side.
        assert not any(count for name, count in result.get("barriers", {}).items() if name != "loose_weight"), result
        registers, spilled = result["resources"]
        assert (registers <= 128 and not spilled) or result["case"][0] != "AdamW", result
