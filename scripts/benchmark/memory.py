"""The resident memory of a process that has run a model, beside the CPU provider's. For Linux."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort

type Feeds = dict[str, np.ndarray]
_SIDE, _LAYER_MIB = 2048, 16


def _save_chain(path: Path, layers: int, is_external: bool) -> None:
    import onnx

    random = np.random.default_rng(0)
    nodes = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(layers))
    graph = f"g (float[8,{_SIDE}] x0) => (float[8,{_SIDE}] x{layers}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    for n in range(layers):
        weights = random.standard_normal((_SIDE, _SIDE), np.float32) / np.float32(_SIDE**0.5)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{n}"))
    onnx.save(model, path, save_as_external_data=is_external, location=f"{path.name}.data")


def _feeds(path: Path) -> Feeds:
    from onnxruntime_ep_opencl.cli.workload import Workload

    return dict(Workload(path, (), None, {}).feeds)


def _resident_mib(path: Path, feeds: Feeds, peer: str) -> int:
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


def _report(name: str, path: Path, fresh: ProcessPoolExecutor) -> None:
    feeds, peers = fresh.submit(_feeds, path).result(), ("opencl", "opencl", "cpu")  # the first fills the kernel cache
    _, ours, theirs = (fresh.submit(_resident_mib, path, feeds, peer).result() for peer in peers)
    print(f"| {name} | {ours} | {theirs} | {ours / theirs:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="ONNX files, in place of chains of products")
    parser.add_argument("--mib", type=int, nargs="+", default=[16, 256, 1024], help="the weights of those chains")
    arguments = parser.parse_args()
    print("| Model | This provider, MiB | CPU provider, MiB | Ratio |\n|---|---|---|---|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for path in arguments.models:
            _report(path.name, path, fresh)
        for mib in [] if arguments.models else arguments.mib:
            for is_external in (False, True):
                with tempfile.TemporaryDirectory() as folder:
                    path = Path(folder, "model.onnx")
                    fresh.submit(_save_chain, path, mib // _LAYER_MIB, is_external).result()
                    _report(f"{mib} MiB{', external' * is_external}", path, fresh)


if __name__ == "__main__":
    main()
