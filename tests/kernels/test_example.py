import runpy
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "resnet_block.py"


@pytest.mark.parametrize("device", ["cpu", "emulator"], indirect=True)
def test_a_pretrained_bottleneck_gets_the_gradients_of_pytorch(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--device", device])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert not stopped.value.code
    assert "conv2.weight" in capsys.readouterr().out
