"""Compiles kernels for real targets, which needs no GPU, and prints as JSON what their code is like.

It runs in a process of its own, because Triton's interpreter must be off.
"""

import json
import re
import subprocess
import sys
import tempfile

import reducing
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from steprule import RULES
from steprule.backends.triton.calculation import calculation_text
from steprule.backends.triton.jobs import ChunkLoop, loops_of
from steprule.backends.triton.kernels import load_kernels, options_for
from steprule.backends.triton.launcher import schedules_of, sweep_text
from steprule.backends.triton.shares import add_shares_text
from steprule.backends.triton.tiles import THREADS, tiles_for
from steprule.engine.calculations import ADD_SQUARES, ADMIT, CLIP
from steprule.graph.shapes import ELEMENT
from steprule.program import Program
from steprule.storage.bits import ITEM_BYTES

TARGETS = {
    **{f"sm_{capability}": GPUTarget("cuda", capability, 32) for capability in (70, 75, 80, 90)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}


def type_of(name):
    if name in ("table", "scalars", "shares", "additions"):
        return "*i64"
    return "*i32" if name == "jobs" else "i32" if name.endswith(("tensors", "_width", "_count")) else "*fp64"


def compiled(text, target):
    kernels = {name: each for name, each in vars(load_kernels(text)).items() if hasattr(each, "arg_names")}
    target, found = TARGETS[target], {}
    for name in kernels.keys() - {"power"}:
        source = ASTSource(kernels[name], {each: type_of(each) for each in kernels[name].arg_names})
        found[name] = triton.compile(source, target=target, options=options_for(target.warp_size))
        assert found[name].metadata.num_warps * target.warp_size == THREADS
    return found


def resources(kernel):
    with tempfile.TemporaryDirectory() as folder:
        with open(path := folder + "/kernel.cubin", "wb") as file:
            file.write(kernel.asm["cubin"])
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return [int(number) for number in re.search(r"REG:(\d+) STACK:(\d+)", text).groups()]


def wide_bytes(ptx, verb):
    accesses = re.findall(verb + r"\.global\.(?:v(\d)\.)?b(\d+)", ptx)
    return sum(size for lanes, bits in accesses if (size := int(lanes or 1) * int(bits) // 8) >= 8)


def tile_facts(program, each, loops):
    """For each tile but the last: the bytes that a thread moves in wide accesses, and those that it should."""
    for tile, loop in zip(tiles_for(program, each)[:-1], loops, strict=False):
        # Four bytes of 8-bit remainder look like one float.
        wide = [array for array, size in tile.wide.items() if size >= 8]
        moved = [sum(ITEM_BYTES[array.dtype] for array in wide if array in some) for some in (each.loads, each.stores)]
        yield {
            "wide": [wide_bytes(loop, "ld"), wide_bytes(loop, "st")],
            "needed": [size * tile.length // THREADS for size in moved],
            # Threads trade a misaligned weight's elements, so that their narrow stores still lie side by side.
            "may_wait": each.has_blocks or tile.name == "loose_weight" or bool(each.broadcast) != tile.within_rows,
            "barriers": loop.count("bar.sync"),
        }


def sweep_facts(program, sweep, kernel):
    if "ptx" not in kernel.asm:
        return {"text": kernel.asm["amdgcn"][:500], "tiles": []}
    ptx = kernel.asm["ptx"]
    loops = [loop for _, loop in re.findall(r"^(\$L__BB\w+):(.*?)bra(?:\.uni)?\s+\1;", ptx, re.S | re.M)]
    only, *others = loops_of(sweep)
    has_tiles = not others and isinstance(only, ChunkLoop) and only.each.domain is ELEMENT
    return {
        "text": ptx[:500],
        "resources": resources(kernel),
        "long divisions": [len(re.findall(r"(?:div|rem)\.[su]64", loop)) for loop in loops],
        "tiles": list(tile_facts(program, only.each, loops)) if has_tiles else [],
    }


def main(cases):
    for target in {case[-1] for case in cases}:
        for text in (*map(calculation_text, (ADMIT, ADD_SQUARES, CLIP)), *map(add_shares_text, ("float32", "float64"))):
            assert compiled(text, target)
    for case in cases:
        name, weights, state, part, target = case
        rule = RULES.get(name.lower()) or getattr(reducing, name)
        variant = rule.variant(rule.settings("torch", {"momentum": 0.9}))
        program = Program(variant, weights, weights, state, state == "int8", part == "accumulation")
        schedule = schedules_of(program)[["update", "measurement", "accumulation"].index(part)]
        for sweep in schedule.sweeps:
            kernel = compiled(sweep_text(program, schedule, sweep), target)["sweep"]
            yield {"case": case, **sweep_facts(program, sweep, kernel)}


if __name__ == "__main__":
    print(json.dumps(list(main(json.loads(sys.argv[1])))))
