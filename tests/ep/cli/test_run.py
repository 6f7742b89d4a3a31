import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from support.helpers import parse_model, run_python

APP = """
import multiprocessing, sys
import numpy as np
import onnxruntime as ort

def infer(name):
    session = ort.InferenceSession(name, providers=["CPUExecutionProvider"], provider_options=[{}])
    (y,) = session.run(None, {"x": np.ones(1, np.float32)})
    return session.get_providers()[0], float(y[0])

if __name__ == "__main__":
    print(sys.argv[1:], infer("large.onnx"), infer("small.onnx"))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(infer, ["large.onnx"]))
    sys.exit(7)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, size in (("large", 2**20), ("small", 4)):
        model = parse_model(
            f"g (float[1] x) => (float[{size}] y) {{ y = Add(x, w) }}", {"w": np.ones(size, np.float32)}
        )
        onnx.save(model, tmp_path / f"{name}.onnx")
    (tmp_path / "app.py").write_text(APP)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(*arguments):
    command = [sys.executable, "-m", "onnxruntime_ep_opencl.cli", "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_program_and_its_children_move_to_the_device(folder):
    finished = run("app.py", "--device", "-m", "two words")
    assert finished.returncode == 7, finished.stderr
    assert finished.stdout.splitlines() == [
        "['--device', '-m', 'two words'] ('OpenCLExecutionProvider', 2.0) ('CPUExecutionProvider', 2.0)",
        "('OpenCLExecutionProvider', 2.0)",
    ]
    large, small = finished.stderr.splitlines()
    assert "large.onnx: 1 of 1 node on" in large
    assert large.endswith("1 launch in the first run (2 processes)")
    assert small.endswith("small.onnx: on the CPU: it is too small to gain")


def test_a_module_keeps_its_own_sitecustomize(folder, monkeypatch):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("MARK = 'mine'")
    (folder / "tool.py").write_text("import app, sitecustomize; print(sitecustomize.MARK, app.infer('small.onnx'))")
    monkeypatch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
    finished = run("--small-models", "-m", "tool")
    assert finished.stdout == "mine ('OpenCLExecutionProvider', 2.0)\n", finished.stderr


def test_only_adopt_changes_sessions_and_a_slow_small_model_moves(folder):
    run_python("""
        import numpy as np
        import onnxruntime as ort
        import onnxruntime_ep_opencl as opencl
        from support.helpers import cpu_session, parse_model
        from onnxruntime_ep_opencl.api import adoption
        from onnxruntime_ep_opencl.common.cpu_provider import cpu_options

        def launches(session):
            with opencl.trace() as counters:
                assert session.run(None, {"x": np.ones(1, np.float32)})[0][0] == 2
            return counters.dispatches

        assert launches(cpu_session("large.onnx")) == 0
        opencl.adopt(on_error="raise")
        assert launches(cpu_session("large.onnx")) == 1
        assert launches(ort.InferenceSession("large.onnx", cpu_options())) == 0
        small = cpu_session("small.onnx")
        adoption.SLOW_RUN_SECONDS = 1000
        assert [launches(small) for _ in range(5)] == [0] * 5
        adoption.SLOW_RUN_SECONDS = 0
        assert [launches(small) for _ in range(5)] == [0, 0, 0, 1, 1]
    """)


@pytest.mark.skipif(os.name != "posix", reason="a script with a #! line")
def test_a_console_script_is_found_even_beside_a_folder_of_its_name(folder, monkeypatch):
    for name in ("bin", "my-service"):
        (folder / name).mkdir()
    source = f"#!{sys.executable}\nimport sys; sys.path.append('.'); import app; print(app.infer(sys.argv[1]))"
    (folder / "bin/my-service").write_text(source)
    (folder / "bin/my-service").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    finished = run("my-service", "large.onnx")
    assert finished.stdout == "('OpenCLExecutionProvider', 2.0)\n", finished.stderr
    assert "no script or command 'absent'" in run("absent").stderr
