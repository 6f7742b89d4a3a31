"""Time each operator alone, at a realistic size and at ten times it, and list the worst ratios to the CPU provider.

Times are from host array to host array. A case's allowance is three times the CPU provider's time and 0.2 ms on a CPU
device; on a GPU it is the CPU provider's time, the copies and 0.1 ms. It fails if a result is wrong or a node leaves
the device.
"""

import argparse
import re
import statistics
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.devices import open_device
from scripts.benchmark.operator_cases import CASES, Call, Stored, stored


@dataclass(frozen=True)
class Timing:
    name: str
    ms: float
    cpu_ms: float
    allowance_ms: float
    launches: int
    correct: bool

    def __str__(self) -> str:
        ratios = f"{self.ms / self.cpu_ms:.2f} | {self.ms / self.allowance_ms:.2f}"
        name = self.name if self.correct else f"{self.name} WRONG"
        return f"| {name} | {self.ms:.3g} | {self.cpu_ms:.3g} | {ratios} | {self.launches} |"


_HEADER = "| Case | ms | CPU provider's ms | Ratio | Share of the allowance | Launches |\n|---|---|---|---|---|---|"


def _model(call: Call) -> tuple[bytes, dict[str, np.ndarray]]:
    domain, _, op_type = call.operator.rpartition(".")
    names = ["" if value is None else f"in{number}" for number, value in enumerate(call.inputs)]
    given = {name: value for name, value in zip(names, call.inputs, strict=True) if name}
    feeds = {name: value for name, value in given.items() if not isinstance(value, Stored)}
    outputs = [f"out{number}" for number in range(call.outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, names, outputs, domain=domain, **call.attributes)],
        op_type,
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        [onnx.numpy_helper.from_array(value.array, name) for name, value in given.items() if name not in feeds],
    )
    opsets = [onnx.helper.make_opsetid("", call.opset), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def _device_session(model: bytes) -> ort.InferenceSession:
    options = opencl.session_options(on_error="raise")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(model, options, enable_fallback=False)


def _median_ms(session: ort.InferenceSession, feeds: Mapping[str, np.ndarray], seconds: float) -> float:
    session.run(None, feeds)
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < seconds:
        start = time.perf_counter()
        session.run(None, feeds)
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations)


def _copies_ms(uploaded: int, downloaded: int, seconds: float) -> float:
    """The time of a node that moves as many bytes, and computes next to nothing. A slice would upload only a part."""
    words, wanted = np.zeros(uploaded // 4 + 1, np.float32), downloaded // 4 + 2
    model, feeds = _model(Call("Resize", words, None, None, stored(wanted), mode="nearest"))
    return _median_ms(_device_session(model), feeds, seconds)


def _agrees(result: np.ndarray, expected: np.ndarray, call: Call) -> bool:
    if result.shape != expected.shape or call.is_random:
        return result.shape == expected.shape
    if expected.dtype.kind != "f" and expected.dtype.itemsize > 1:
        return bool(np.array_equal(result, expected))
    expected = expected.astype(np.float64)
    return bool(np.linalg.norm(result - expected) <= call.tolerance * np.linalg.norm(expected))


def measure(name: str, call: Call, seconds: float, is_cpu: bool) -> Timing:
    model, feeds = _model(call)
    reference = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    expected, cpu_ms = reference.run(None, feeds), _median_ms(reference, feeds, seconds)
    del reference  # its threads would go on spinning
    session = _device_session(model)
    ms = _median_ms(session, feeds, seconds)
    with opencl.trace() as counters:
        results = session.run(None, feeds)
    moved = (sum(array.nbytes for array in arrays) for arrays in (feeds.values(), results))
    allowance = 3 * cpu_ms + 0.2 if is_cpu else cpu_ms + _copies_ms(*moved, seconds) + 0.1
    correct = all(_agrees(result, wanted, call) for result, wanted in zip(results, expected, strict=True))
    return Timing(name, ms, cpu_ms, allowance, counters.dispatches, correct)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases whose name this expression matches")
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10], help="times the realistic size")
    parser.add_argument("--seconds", type=float, default=0.1, help="to repeat each case, on each provider")
    parser.add_argument("--worst", type=int, default=20, help="how many cases to list again at the end")
    arguments = parser.parse_args()
    info = open_device(Options.resolve().device).info
    print(f"{info.name}, ONNX Runtime {ort.__version__}\n\n{_HEADER}")
    timings, failures = [], 0
    for name in filter(re.compile(arguments.pattern).search, CASES):
        for scale in arguments.scales:
            try:
                timings.append(measure(f"{name} x{scale}", CASES[name](scale), arguments.seconds, info.is_cpu))
                print(timings[-1], flush=True)
            except Exception as error:  # ONNX Runtime's errors share no other base
                failures += 1
                print(f"| {name} x{scale} FAILED: {' '.join(str(error).split())[:300]} |", flush=True)
    timings.sort(key=lambda timing: -timing.ms / timing.allowance_ms)
    over = sum(timing.ms > timing.allowance_ms for timing in timings)
    print(f"\n{over} of {len(timings)} cases are over their allowance.")
    if arguments.worst:
        print(f"\n{_HEADER}", *timings[: arguments.worst], sep="\n")
    return int(failures > 0 or not all(timing.correct for timing in timings))


if __name__ == "__main__":
    sys.exit(main())
