"""Starting processes is slow, so each launch runs a whole file of tests on every rank."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from nested import report_cases


@pytest.mark.parametrize(
    ("ranks", "file"),
    [
        (2, "averages_on_two_ranks.py"),
        pytest.param(2, "on_two_ranks.py", marks=pytest.mark.exhaustive),
        pytest.param(4, "on_four_ranks.py", marks=pytest.mark.exhaustive),
    ],
)
def test_every_rank_passes(ranks, file, subtests, tmp_path):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # A rank must stop at its first failure, or the others would wait for it. "prepend" lets it import spreading.py.
    options = ["--exitfirst", "--import-mode=prepend", "--quiet", "--show-capture=no", "-p", "no:cacheprovider"]
    # pytest fills in the variable.
    tests = ["-m", "pytest", *options, f"--junitxml={tmp_path}/$RANK.xml", Path(__file__).with_name(file)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""}
    launch = subprocess.run([*torchrun, *rendezvous, *tests], env=environment, capture_output=True, text=True)
    report_cases(subtests, launch, [tmp_path / f"{rank}.xml" for rank in range(ranks)])
