"""Installs the committed project into clean environments, and runs each outside the checkout: `make test-installs`.

Pass the path of another Python to try that one.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TORCH = "torch==2.16.*"
OPTAX_STEP = """
import jax.numpy as jnp, steprule.optax
w, nadam = jnp.ones(3), steprule.optax.nadam(0.1)
assert nadam.update(w, nadam.init(w), w)[0][0] < 0
"""
KERAS_STEP = """
import os
os.environ["KERAS_BACKEND"] = "jax"
import keras, steprule.keras
w = keras.Variable([1.0])
steprule.keras.Nadam(0.1).apply([keras.ops.ones(1)], [w])
assert w[0] < 1
"""


def check(python, folder, title, requirements, *command):
    print(f"\n== {title}", flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as place:
        subprocess.run([python, "-m", "venv", place], check=True)
        subprocess.run([f"{place}/bin/pip", "install", "--quiet", "--no-compile", *requirements], check=True)
        subprocess.run([f"{place}/bin/{command[0]}", *command[1:]], check=True, cwd=place)


def main(python=sys.executable):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "--quiet", ROOT, clone := f"{folder}/clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, clone], check=True, capture_output=True)
        (wheel,), (archive,) = Path(folder).glob("*.whl"), Path(folder).glob("*.tar.gz")
        demo = ("python", f"{clone}/examples/demo.py")
        for title, source in (
            ("wheel", wheel.as_uri()),
            ("source archive", archive.as_uri()),
            ("git URL", f"git+file://localhost{clone}"),
        ):
            check(python, folder, title, [f"steprule[torch] @ {source}", TORCH, "scikit-learn", "tqdm"], *demo)
        check(python, folder, "no extra", [wheel], "python", f"{clone}/examples/numpy_network.py")
        check(
            python,
            folder,
            "torch alone",
            [f"{wheel}[torch]", TORCH],
            "steprule",
            "bench",
            "--suite=torch",
            "--shapes=policy",
            "--seconds=0",
        )
        check(python, folder, "jax alone", [f"{wheel}[jax]"], "python", "-c", OPTAX_STEP)
        check(python, folder, "keras alone, on JAX", [f"{wheel}[keras]", "jax"], "python", "-c", KERAS_STEP)
        check(
            python,
            folder,
            "compare alone",
            [f"{wheel}[compare]"],
            "steprule",
            "compare",
            "digits",
            "--optimizers=adam,nadam",
            "--preset=quick",
            "--out=study",
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
