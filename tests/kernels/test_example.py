import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet_block.py"


@pytest.mark.parametrize("name", ["cpu", "emulator"])
def test_a_pretrained_bottleneck_gets_the_gradients_of_pytorch(name):
    command = [sys.executable, EXAMPLE, "--device", name]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "conv2.weight" in finished.stdout
