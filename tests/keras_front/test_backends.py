"""Keras fixes its backend at import, so each backend's checks run in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from nested import report_cases

FILES = ("on_one_backend.py", "real_programs.py", "stored_files.py", "moving_average.py", "muon.py")
CHECKS = [Path(__file__).with_name(name) for name in FILES]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("torch", ["--part=quick"], id="torch, quick"),
        pytest.param("torch", ["--part=exhaustive"], id="torch, the rest", marks=pytest.mark.exhaustive),
        pytest.param("jax", [], id="jax", marks=pytest.mark.exhaustive),
        pytest.param("tensorflow", [], id="tensorflow", marks=pytest.mark.exhaustive),
    ],
)
def test_keras_on(name, options, subtests, tmp_path):
    report = tmp_path / "report.xml"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options, f"--junitxml={report}"]
    run = subprocess.run([*command, *CHECKS], env=os.environ | {"KERAS_BACKEND": name}, capture_output=True, text=True)
    report_cases(subtests, run, [report])


@pytest.mark.parametrize(("missing", "advice"), [("keras", "'keras' extra"), ("tensorflow", "set KERAS_BACKEND")])
def test_a_missing_package_is_named_with_its_remedy(missing, advice):
    command = [sys.executable, "-c", f"import sys; sys.modules[{missing!r}] = None; import steprule.keras"]
    result = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "tensorflow"}, capture_output=True, text=True)
    assert advice in result.stderr.splitlines()[-1]
