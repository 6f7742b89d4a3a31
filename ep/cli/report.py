"""`ort-opencl report`. It holds no path, no name of a user or a machine, and nothing of the user's models."""

import json
import platform
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from onnxruntime_ep_opencl.api.registration import session_options
from onnxruntime_ep_opencl.cli.bench import time_runs
from onnxruntime_ep_opencl.cli.output import say
from onnxruntime_ep_opencl.cli.workload import write_file
from onnxruntime_ep_opencl.common.compare import distance
from onnxruntime_ep_opencl.common.cpu_provider import cpu_options
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.device.device import Device, DeviceError
from onnxruntime_ep_opencl.device.devices import list_devices, open_device
from onnxruntime_ep_opencl.partition.graph.model_file import check_target
from onnxruntime_ep_opencl.runtime.calibration import Finding, calibration_of
from onnxruntime_ep_opencl.runtime.self_test import trusted_profile

_SECONDS = 0.3
_PRECISIONS = ("fp32", "fp16")
# Each is an input's shape, the shape of the weights `w`, and nodes from `x` to `y`.
_CASES = {
    "matmul": ((512, 768), (768, 768), "y = MatMul(x, w)"),
    "convolution": ((1, 64, 56, 56), (64, 64, 3, 3), "a = Conv<pads=[1,1,1,1]>(x, w)  y = Conv<pads=[1,1,1,1]>(a, w)"),
    "depthwise": ((1, 96, 56, 56), (96, 1, 5, 5), "y = Conv<group=96, pads=[2,2,2,2]>(x, w)"),
    "attention": (
        (6, 256, 64),
        (64,),
        "q = Mul(x, w)  k = Transpose<perm=[0,2,1]>(x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x)",
    ),
}


def _benchmark(case: str, device: Device) -> dict[str, Any]:
    shape, weights, nodes = _CASES[case]
    random, header = np.random.default_rng(0), '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} g (float{list(shape)} x) => (float{list(shape)} y) {{ {nodes} }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(weights, np.float32) / 20, "w"))
    code, feeds = model.SerializeToString(), {"x": random.standard_normal(shape, np.float32)}
    session = ort.InferenceSession(code, cpu_options(), ["CPUExecutionProvider"])
    expected = session.run(None, feeds)
    results: dict[str, Any] = {"cpu": time_runs(partial(session.run, None, feeds), _SECONDS)}
    for precision in _PRECISIONS:
        options = session_options(cpu_options(), device=str(device.listed.index), precision=precision, on_error="raise")
        try:
            session = ort.InferenceSession(code, options, enable_fallback=False)
            difference = distance(session.run(None, feeds), expected)
            results[precision] = {"difference": difference, **time_runs(partial(session.run, None, feeds), _SECONDS)}
        except Exception as error:  # ONNX Runtime's errors share no other base class
            results[precision] = {"error": _without_paths(error)}
    return results


def _without_paths(fault: object) -> str:
    """The first line. A driver's message may name a file in the user's folders."""
    words = str(fault).strip().partition("\n")[0].split()
    first_path = next((place for place, word in enumerate(words) if "/" in word or "\\" in word), None)
    return " ".join(words if first_path is None else [*words[:first_path], "..."])


def _described(finding: Finding) -> dict[str, object]:
    return finding._asdict() | {"fault": _without_paths(finding.fault)}


def _self_tests(device: Device, options: Options) -> dict[str, Any]:
    profiles = {each: trusted_profile(device, replace(options, precision=each)) for each in _PRECISIONS}  # type: ignore[arg-type]
    found: dict[str, Any] = {"profiles": {precision: profile.name for precision, profile in profiles.items()}}
    if device.profile.calibrates:
        profile, findings, reductions = calibration_of(device, replace(options, precision="fp16"))
        found |= {"units": profile.info.compute_units, "cycles_per_second": profile.cycles_per_second}
        found["accumulators"] = profile.accumulators
        found["tiles"] = {name: _described(finding) for name, finding in findings.items()}
        found["sub_group_reductions"] = reductions and _described(reductions)
    return found


def write_report(target: Path, selector: str | None, force: bool) -> None:
    check_target(target, set(), force)
    options, listing = Options.resolve({"device": selector}), list_devices()
    report: dict[str, Any] = {
        "versions": {name: version(name) for name in ("onnxruntime-ep-opencl", "pyopencl")},
        "system": {"os": platform.system(), "machine": platform.machine(), "python": platform.python_version()},
        "devices": [{"driver": listed.driver, **asdict(listed.info)} for listed in listing.devices],
        "faults": [*map(_without_paths, listing.faults)],
    }
    report["versions"]["onnxruntime"] = ort.__version__
    try:
        device = open_device(options.device, options.cache_dir)
        report["chosen"] = device.info.name
        report["self_tests"] = _self_tests(device, options)
        report["benchmark"] = {case: _benchmark(case, device) for case in _CASES}
    except DeviceError as error:
        report["faults"] += map(_without_paths, error.faults or [str(error)])
        say(f"warning: {error}", stderr=True)
    plain = json.loads(json.dumps(report, default=sorted), parse_constant=lambda _: None)
    write_file(target, json.dumps(plain, indent=2).encode() + b"\n")
    say(f"Wrote {target}. It describes the device and its driver, and holds nothing personal.")
