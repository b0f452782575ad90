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


def digits(folder: Path, options: str) -> None:
    first, again = (timed(folder, options) for _ in range(2))
    print(f"digits, two optimizers, quick: {first:.1f} s; again on the finished folder: {again:.2f} s")


def workers(folder: Path, options: str) -> None:
    seconds = {}
    for count in (1, 2):
        out = folder / str(count)
        seconds[count] = timed(out, f"{options} --workers {count}")
        saved = sorted(((out / "runs" / f"{run['id']}.json").stat().st_mtime, run["seconds"]) for run in runs_in(out))
        training = sum(run_seconds for _, run_seconds in saved)
        print(f"{count} worker(s): {seconds[count]:.1f} s for {len(saved)} runs of {training / len(saved):.2f} s")
        if count == 1:
            between = (saved[-1][0] - saved[0][0] - training + saved[0][1]) / (len(saved) - 1)
            once = seconds[count] - training - between * len(saved)
            print(f"overhead: {1000 * between:.1f} ms a run and {once:.1f} s a study")
            print(f"in all {seconds[count] / training - 1:.1%} of training time", flush=True)
    print(f"two workers are {seconds[1] / seconds[2]:.2f}x as fast as one")


def resume(folder: Path, options: str) -> None:
    timed(folder, options)
    count = len(runs_in(folder))
    for path in (folder / "results.json", folder / "report.html", next(folder.glob("runs/*-1-0.json"))):
        path.unlink()
    first, again = (timed(folder, options) for _ in range(2))
    print(f"{count:,} runs: resumed and reported in {first:.1f} s; again on the finished folder: {again:.2f} s")


BENCHMARKS = {
    "digits": (digits, "digits --optimizers adam,nadam --preset quick --workers 2"),
    "workers-quick": (workers, "digits --preset quick --steps 18000"),
    "workers-standard": (workers, "digits --preset standard --steps 18000"),
    "resume": (resume, "digits --optimizers paper --preset thorough --margin 0 --steps 2"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    measure, options = BENCHMARKS[parser.parse_args().benchmark]
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), options)


if __name__ == "__main__":
    main()
