"""Triton builds every kernel for real targets, which needs no GPU."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import NAMES, python

COMPILE = """
import json, re, triton, reducing
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from steprule import RULES
from steprule.backends.triton.launcher import load_kernels
from steprule.backends.triton.source import TritonSource
from steprule.graph.shapes import ELEMENT
from steprule.program import Program
from steprule.storage.bits import ITEM_BYTES

SIGNATURES = {
    "prepare": {
        "table": "*i64", "settings": "*fp64", "settings_width": "i32", "controls": "*fp64", "scalars": "*i64",
        "tensors": "i32",
    },
    "finish": {"table": "*i64", "first_chunks": "*i64", "totals": "*fp64"},
    "add_up": {"table": "*i64", "scalars": "*i64", "chunks": "*i64"},
    "sweep": {"table": "*i64", "scalars": "*i64", "chunks": "*i64", "totals": "*fp64"},
}
results = []
for name, weights, state, part, capability in CASES:
    rule = RULES.get(name.lower()) or getattr(reducing, name)
    variant = rule.variant(rule.settings("torch", {"momentum": 0.9}))
    program = Program(variant, weights, weights, state, state == "int8", part == "accumulation")
    for each in sum(program.update, []) if part == "update" else [getattr(program, part)]:
        for kernel_name, kernel in vars(load_kernels(TritonSource(program, each))).items():
            for signature in [signature for word, signature in SIGNATURES.items() if kernel_name.startswith(word)]:
                ptx = triton.compile(ASTSource(kernel, signature), target=GPUTarget("cuda", capability, 32)).asm["ptx"]
            if kernel_name == "sweep" and each.domain is ELEMENT and not each.axis_totals:
                moved = (each.loads, each.stores)
                needed = [sum(ITEM_BYTES[a.dtype] for a in arrays if a.varies is ELEMENT) for arrays in moved]
                wide = [len(re.findall(verb + r"\\.global\\.(?:v4\\.b32|v2\\.b64)", ptx)) for verb in ("ld", "st")]
                results.append({"needed": needed, "wide": wide, "target": f"sm_{capability}" in ptx})
print(json.dumps(results))
"""

FORMATS = [("float64", "float64"), ("float32", "bfloat16"), ("float16", "float32"), ("bfloat16", "int8")]
# Rules and formats are traced apart, so each rule takes one format in turn, and both targets see every format.
QUICK = [
    *((name, *FORMATS[at % 4], "update", (80, 90)[at // 4 % 2]) for at, name in enumerate(NAMES)),
    ("ANCHORED", "bfloat16", "int8", "update", 90),
    ("AdamW", "float32", "float32", "update", 90),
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
def test_full_tiles_move_16_bytes_at_a_time(cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    results = json.loads(python(f"CASES = {cases}\n{COMPILE}", env=environment, cwd=Path(__file__).parents[1]))
    assert len(results) >= len(cases)
    # A thread has 16 elements of each array, so it needs one wide access for each byte of an element.
    assert [(result["wide"], result["target"]) for result in results] == [
        (result["needed"], True) for result in results
    ]
