import sys
import warnings
from types import SimpleNamespace

import onnx
import pytest

from onnxruntime_ep_opencl.cli.main import main
from support.helpers import parse_model, random_array


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Runs `ort-opencl` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ort-opencl", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        output, errors = capfd.readouterr()
        return SimpleNamespace(status=stop.value.code, output=output, errors=errors)

    return run


@pytest.fixture
def mixed_model(tmp_path):
    """Device, CPU, device, under names that a terminal or a page could misread."""
    text = """g (float[batch,8] x) => (float[batch,4] y) {
        [first] a = Tanh(x)
        [middle] b = Softsign(a)
        [last] y = MatMul(b, w)
    }"""
    model = parse_model(text, {"w": random_array(8, 4)})
    model.graph.node[1].name = "<script>[red]\x1b[2J"
    path = tmp_path / "modèle à moi.onnx"
    onnx.save(model, path)
    return path
