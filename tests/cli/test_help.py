import subprocess
import sys

HEAVY = {"numba", "llvmlite", "cupy", "sympy", "scipy", "torch", "ml_dtypes", "matplotlib"}


def test_the_help_lists_every_command_and_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "nbops", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "{bench,cache,doctor,emulate,tune}" in finished.stdout
    loaded = {line.split()[-1] for line in finished.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & HEAVY
