"""Triton builds every kernel for real targets, which needs no GPU."""

import json
import os
from importlib.util import find_spec

import pytest
from support import NAMES, python

COMPILE = """
import json, re, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from steprule import RULES
from steprule.kernels.gpu import load_kernels
from steprule.kernels.program import Blueprint

SIGNATURES = {
    "prepare": {"table": "*i64", "settings": "*fp64", "controls": "*fp64", "scalars": "*i64", "rows": "i32"},
    "sweep": {"table": "*i64", "scalars": "*i64", "chunks": "*i64", "totals": "*fp64"},
}
results = []
for name, weights, state, part, capability in CASES:
    rule = RULES[name.lower()]
    recipe = rule.recipe(rule.settings("torch", {"momentum": 0.9}))
    program = getattr(Blueprint(recipe, weights, weights, state, state == "int8", part == "accumulate"), part)
    for kernel, signature in SIGNATURES.items():
        source = ASTSource(getattr(load_kernels(program), kernel), signature)
        ptx = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["ptx"]
    loaded = [symbol.detail for symbol in program.body if hasattr(symbol.detail, "dtype")]
    from steprule.storage.array import ITEM_BYTES
    needed = [sum(ITEM_BYTES[a.dtype] for a in arrays if a.varies == 2) for arrays in (loaded, program.stores)]
    wide = [len(re.findall(verb + r"\\.global\\.(?:v4\\.b32|v2\\.b64)", ptx)) for verb in ("ld", "st")]
    results.append({"needed": needed, "wide": wide, "target": f"sm_{capability}" in ptx})
print(json.dumps(results))
"""

FORMATS = [("float64", "float64"), ("float32", "bfloat16"), ("float16", "float32"), ("bfloat16", "int8")]
# Rules and formats are traced apart, so each rule takes one format in turn, and both targets see every format.
QUICK = [
    *((name, *FORMATS[at % 4], "update", (80, 90)[at // 4]) for at, name in enumerate(NAMES)),
    ("AdamW", "float32", "float32", "update", 90),
    ("AdamW", "bfloat16", "float32", "sum_of_squares", 90),
    ("AdamW", "float32", "float32", "accumulate", 80),
]
EVERY = [
    (name, *storage, "update", capability)
    for name in NAMES
    for storage in [*FORMATS, ("float32", "float32")]
    for capability in (80, 90)
]


@pytest.mark.skipif(not find_spec("triton"), reason="Triton has no build for this platform")
@pytest.mark.parametrize("cases", [QUICK, pytest.param(EVERY, marks=pytest.mark.slow)], ids=["quick", "every"])
def test_full_tiles_move_16_bytes_at_a_time(cases):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    results = json.loads(python(f"CASES = {cases}\n{COMPILE}", env=environment))
    # A thread has 16 elements of each array, so it needs one wide access for each byte of an element.
    assert [(result["wide"], result["target"]) for result in results] == [
        (result["needed"], True) for result in results
    ]
