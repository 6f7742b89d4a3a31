"""The engines that run ONNX files. Each is set up at its best, and proves where it runs."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from scripts.benchmark.cases import Case, Feeds

type Run = Callable[[Feeds], np.ndarray]
PRECISIONS = ("fp32", "tf32", "fp16")


@dataclass
class Prepared:
    settings: dict[str, Run]
    """Ways to run the model. All are timed, and the fastest correct one counts."""
    device: str
    precision: str = "fp32"
    facts: Callable[[], dict[str, Any]] = field(default=dict)
    """Called after the timing."""


def _first_output(session: ort.InferenceSession) -> Run:
    return lambda feeds: session.run(None, feeds)[0]


def cpu(case: Case, feeds: Feeds) -> Prepared:
    session = ort.InferenceSession(case.model, providers=["CPUExecutionProvider"])
    return Prepared({"default": _first_output(session)}, f"{os.cpu_count()} CPU cores")


def opencl(case: Case, feeds: Feeds, *variants: str) -> Prepared:
    """Each variant is a precision or the name of a device profile."""
    precision = "fp32"
    for variant in variants:
        if variant in PRECISIONS:
            precision = variant
        else:
            os.environ["ORT_OPENCL_PROFILE"] = variant
    import onnxruntime_ep_opencl as provider
    from onnxruntime_ep_opencl.common.options import Options
    from onnxruntime_ep_opencl.device.devices import open_device

    options = provider.session_options(precision=precision, on_error="raise")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with provider.trace() as first:
        run = _first_output(ort.InferenceSession(case.model, options))
        run(feeds)
    assert first.dispatches > 0, "nothing ran on the device"

    def facts() -> dict[str, Any]:
        with provider.trace() as warm:
            run(feeds)
        assert warm.dispatches > 0 and not warm.fallbacks, "the session left the device"
        return {
            "dispatches": warm.dispatches,
            "waits": warm.waits,
            "compilations": first.compilations,
            "peak_device_bytes": max(first.peak_device_bytes, warm.peak_device_bytes),
            "file_bytes": case.model.stat().st_size,
        }

    device = open_device(Options.resolve().device)
    return Prepared({"default": run}, f"{device.info.name} ({device.profile.name})", precision, facts)


def webgpu_session(model: Path, variant: str = "", profile: Path | None = None) -> tuple[ort.InferenceSession, Any]:
    """The variant `capture` replays a captured graph, and `nchw` keeps the model's own layout."""
    import onnxruntime_ep_webgpu as plugin

    if all(device.ep_name != plugin.get_ep_name() for device in ort.get_ep_devices()):
        ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    assert devices, "the WebGPU provider found no device"
    settings = {"validationMode": "disabled", "powerPreference": "high-performance"}
    settings |= {
        "": {},
        "nchw": {"preferredLayout": "NCHW"},
        "capture": {"enableGraphCapture": "1", "enableInt64": "1"},
    }[variant]
    options = ort.SessionOptions()
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    options.add_provider_for_devices(devices[:1], settings)
    session = ort.InferenceSession(model, options)
    session.disable_fallback()
    return session, devices[0]


def _webgpu_placement(case: Case, feeds: Feeds) -> list[str]:
    """The provider of each node that ran. ONNX Runtime's record of assignments misses most nodes of this plugin."""
    with tempfile.TemporaryDirectory() as folder:
        session, _ = webgpu_session(case.model, profile=Path(folder, "profile"))
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    return [event["args"]["provider"] for event in events if "provider" in event.get("args", {})]


def webgpu(case: Case, feeds: Feeds, variant: str = "") -> Prepared:
    providers = _webgpu_placement(case, feeds)
    session, device = webgpu_session(case.model, variant)
    placed = sum(provider != "CPUExecutionProvider" for provider in providers)
    assert placed, "no node runs on the WebGPU provider"
    run = _captured(session, device, feeds, case.load().expected[0]) if variant == "capture" else None
    return Prepared(
        {"default": run or _first_output(session)},
        f"WebGPU, first adapter ({device.device.vendor} {device.device.type.name} discovered)",
        facts=lambda: {"nodes_on_device": placed, "nodes": len(providers)},
    )


def _captured(session: ort.InferenceSession, device: Any, feeds: Feeds, output: np.ndarray) -> Run:
    """A captured graph reads and writes fixed device buffers, so the copies are made by hand."""
    memory = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)

    def on_device(array: np.ndarray) -> ort.OrtValue:
        return ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, memory_info=memory)

    inputs, result = {name: on_device(array) for name, array in feeds.items()}, on_device(output)
    binding = session.io_binding()
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, result)

    def run(feeds: Feeds) -> np.ndarray:
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(feeds[name]) for name in inputs], list(inputs.values()))
        session.run_with_iobinding(binding)
        host = np.empty_like(output)
        ort.copy_tensors([result], [ort.OrtValue.ortvalue_from_numpy(host)])
        return host

    return run
