"""Muon beside torch's: the time of a float32 step, and the distance from the same iteration in float64.

Arguments pick sets of shapes, such as `python benchmarks/muon.py lora width64`. To limit the libraries to AVX2, as on a
processor that cannot multiply bfloat16:

    ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2 python benchmarks/muon.py lora width64
"""

import argparse

import torch
from figures import RUNS, print_header, print_row, spread

import steprule.torch
from steprule.bench.contenders import parameters
from steprule.bench.shapes import Shapes
from steprule.bench.timing import race

MODULES = {"ours": steprule.torch, "torch": torch.optim}
# The k-th singular value of the gradient is k to this power.
SPECTRA = {"flat": 0.0, "steep": -2.0}


def layers(width: int, count: int) -> Shapes:
    return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)] * count


SETS: dict[str, Shapes] = {
    "lora": [(8, 768), (768, 8)] * 48,
    "width64": layers(64, 6),
    "width128": layers(128, 6),
    "width256": layers(256, 4),
    "width384": layers(384, 4),
    "width768": layers(768, 2),
    "square512": [(512, 512)] * 8,
}


def iterated(x: torch.Tensor) -> torch.Tensor:
    """The plain iteration, in the dtype of `x`."""
    if len(x) > len(x.T):
        return iterated(x.T).T
    x = x / x.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def distances(shape: tuple[int, ...], power: float) -> dict[str, float]:
    """Of each module's first step from the float64 one, as a share of its size."""
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    grad = left * torch.arange(1.0, min(shape) + 1) ** power @ right
    exact, found = -iterated(grad.double()) * max(1, shape[0] / shape[1]) ** 0.5, {}
    for label, module in MODULES.items():
        weight = torch.zeros(shape)
        weight.grad = grad
        module.Muon([weight], lr=1.0).step()
        found[label] = float((weight - exact).norm() / exact.norm())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=f"any of {', '.join(SETS)} (default: all)")
    parser.add_argument("--seconds", type=float, default=1.0, help="the least time to spend on a set (default: 1)")
    arguments = parser.parse_args()
    if unknown := set(arguments.sets) - SETS.keys():
        parser.error(f"unknown set {min(unknown)!r}. Choose from: {', '.join(SETS)}")
    torch.manual_seed(0)
    print("Distances are ours and then torch's, for the shape on which that ratio is worst.")
    print_header(["Matrices", "Our ms", "Speed-up", *(f"Distance, {name} spectrum" for name in SPECTRA)])
    for name in arguments.sets:
        steps = {label: module.Muon(parameters(SETS[name])).step for label, module in MODULES.items()}
        runs = [race(steps, arguments.seconds) for _ in range(RUNS)]
        cells = [name, spread(1000 * run["ours"] for run in runs), spread(run["torch"] / run["ours"] for run in runs)]
        for power in SPECTRA.values():
            found = [distances(shape, power) for shape in dict.fromkeys(SETS[name])]
            worst = max(found, key=lambda each: each["ours"] / each["torch"])
            cells.append(f"{worst['ours']:.2%}; {worst['torch']:.2%}")
        print_row(cells)


if __name__ == "__main__":
    main()
