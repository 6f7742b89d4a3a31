"""The resident memory of a process that has run a model, beside the CPU provider's. For Linux."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort

_SIDE, _LAYER_MIB = 2048, 16


def _save(path: Path, layers: int, is_external: bool) -> None:
    import onnx

    random = np.random.default_rng(0)
    nodes = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(layers))
    graph = f"g (float[8,{_SIDE}] x0) => (float[8,{_SIDE}] x{layers}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    for n in range(layers):
        weights = random.standard_normal((_SIDE, _SIDE), np.float32) / np.float32(_SIDE**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{n}"))
    onnx.save(model, path, save_as_external_data=is_external, location=f"{path.name}.data")


def _resident_mib(path: Path, peer: str) -> int:
    feeds = {"x0": np.ones((8, _SIDE), np.float32)}
    if peer == "cpu":
        session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        session.run(None, feeds)
    else:
        import onnxruntime_ep_opencl as opencl

        options = opencl.session_options(on_error="raise")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        with opencl.trace() as counters:
            session = ort.InferenceSession(path, options)
            session.run(None, feeds)
        assert counters.dispatches > 0
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) >> 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, nargs="+", default=[16, 256, 1024], help="the sizes of the weights")
    sizes, context = parser.parse_args().mib, multiprocessing.get_context("spawn")
    print("| Weights, MiB | This provider | CPU provider | Ratio |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh:
        for mib in sizes:
            for is_external in (False, True):
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, "model.onnx")
                    fresh.submit(_save, path, mib // _LAYER_MIB, is_external).result()
                    peers = "opencl", "opencl", "cpu"  # the first fills the kernel cache
                    _, ours, theirs = (fresh.submit(_resident_mib, path, peer).result() for peer in peers)
                print(f"| {mib}{', external' * is_external} | {ours} | {theirs} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
