"""Times `steprule compare` as a user runs it, start-up and report included."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(out: Path, options: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "steprule", "compare", *options.split(), "--quiet", "--out", out], check=True)
    return time.perf_counter() - started


def runs_in(out: Path) -> list[dict]:
    return json.loads((out / "results.json").read_text())["runs"]


def digits(folder: Path, steps: int) -> None:
    first, again = (timed(folder, "digits --optimizers adam,nadam --preset quick --workers 2") for _ in range(2))
    print(f"digits, two optimizers, quick: {first:.1f} s; again on the finished folder: {again:.2f} s")


def workers(folder: Path, steps: int) -> None:
    seconds = {}
    for count in (1, 2):
        out = folder / str(count)
        seconds[count] = timed(out, f"digits --steps {steps} --workers {count}")
        runs = runs_in(out)
        training = sum(run["seconds"] for run in runs)
        print(
            f"{count} worker(s): {seconds[count]:.1f} s for {len(runs)} runs of {training / len(runs):.2f} s; "
            f"overhead {seconds[count] * count / training - 1:.1%} of training time",
            flush=True,
        )
    print(f"two workers are {seconds[1] / seconds[2]:.2f}x as fast as one")


def resume(folder: Path, steps: int) -> None:
    options = "digits --optimizers paper --preset thorough --trials 203 --seeds 10 --steps 25"
    timed(folder, options)
    count = len(runs_in(folder))
    for path in (folder / "results.json", folder / "report.html", next(folder.glob("runs/*-tuned-*"))):
        path.unlink()
    first, again = (timed(folder, options) for _ in range(2))
    print(f"{count:,} runs: resumed and reported in {first:.1f} s; again on the finished folder: {again:.2f} s")


def main() -> None:
    benchmarks = {function.__name__: function for function in (digits, workers, resume)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--steps", type=int, default=20_000, help="for `workers`: enough for a run to take a second")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[arguments.benchmark](Path(folder), arguments.steps)


if __name__ == "__main__":
    main()
