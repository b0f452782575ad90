"""Steps every rule and format with kernels compiled for 64-bit Arm, in an emulator: `make test-arm`.

It needs `qemu-aarch64-static` and `micromamba` on the path, and keeps an Arm Python in build/arm. Pass names of rules
to check only those.
"""

import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOME, PYTHON = ROOT / "build" / "arm", "3.14"
# The weights' dtype, the state's, and the share of the distance travelled by which a run may stray.
FORMATS = [
    ("float64", None, 1e-11),
    ("float32", None, 1e-4),
    ("float32", "bfloat16", 0.02),
    ("float16", None, 1e-4),
    # Lion needs the most, because rounding flips a few of its signs.
    ("bfloat16", "int8", 0.06),
]


def emulate():
    packages = HOME / "packages"
    if not packages.exists():
        wanted = [f"python={PYTHON}", "sysroot_linux-aarch64=2.28", "libstdcxx"]
        create = ["micromamba", "create", "-yq", "-p", HOME, "-c", "conda-forge", "--platform", "linux-aarch64"]
        subprocess.run([*create, *wanted], check=True)
        wheels = [f"{name}=={version(name)}" for name in ("numpy", "numba", "platformdirs", "ml_dtypes")]
        platforms = [f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "2014")]
        install = [sys.executable, "-m", "pip", "install", "-q", "--only-binary=:all:", "--python-version", PYTHON]
        subprocess.run([*install, *platforms, "--target", packages, *wheels], check=True)
    paths = {
        "PYTHONPATH": f"{ROOT / 'src'}:{packages}",
        "LD_LIBRARY_PATH": str(HOME / "lib"),
        "XDG_CACHE_HOME": str(HOME / "cache"),
    }
    # With this processor, the emulator needs no time for pointer authentication.
    emulator = ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", HOME / "aarch64-conda-linux-gnu" / "sysroot"]
    subprocess.run(
        [*emulator, HOME / "bin" / "python", __file__, *sys.argv[1:]], check=True, env={**os.environ, **paths}
    )


def drift(kind, settings, recurrence, dtype, state_dtype):
    import numpy as np

    random = np.random.default_rng(0)
    # Small weights, whose 16-bit rounding is little beside the distance that they travel.
    weight = (random.normal(size=(33, 131)) / 64).astype(dtype)
    start = weight.astype(np.float64)
    optimizer, reference = kind([weight], lr=0.01, state_dtype=state_dtype, **settings), recurrence(start)
    for _ in range(3):
        grad = random.normal(size=weight.shape).astype(dtype)
        optimizer.step([grad])
        reference.step(grad.astype(np.float64))
    assert "fused CPU kernel" in optimizer.explain()
    allowed = np.finfo(dtype).eps if dtype != "bfloat16" else 2.0**-7
    error = np.maximum(abs(weight.astype(np.float64) - reference.p) - allowed * abs(reference.p), 0)
    return np.linalg.norm(error) / np.linalg.norm(reference.p - start)


def check():
    from functools import partial

    import ml_dtypes  # noqa: F401
    from recurrences import EXISTS, Recurrence, with_eps
    from reducing import CASES

    import steprule.numpy as optim

    rules = {}
    for name in EXISTS:
        settings = {"momentum": 0.9} if name == "SGD" else with_eps(name)
        rules[name] = getattr(optim, name), settings, partial(Recurrence, name, lr=0.01, **settings)
    for name in ("Factored", "Anchored"):
        rule, settings, recurrence = CASES[name]
        rules[name] = optim.from_rule(rule), settings, recurrence
    rules = {name: rules[name] for name in sys.argv[1:] or rules}
    failures = 0
    for name, parts in rules.items():
        for dtype, state_dtype, allowed in FORMATS:
            found = drift(*parts, dtype, state_dtype)
            failures += not found < allowed
            print(f"{name}, {dtype} weights, {state_dtype or 'plain'} state: {found:.1e} of {allowed}", flush=True)
    print(f"{platform.machine()}: {failures} of {len(rules) * len(FORMATS)} failed")
    sys.exit(failures)


if __name__ == "__main__":
    check() if platform.machine() in ("aarch64", "arm64") else emulate()
