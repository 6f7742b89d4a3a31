"""The decoding benchmark on an ONNX Runtime provider, with the cache extended in place in the provider's memory."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.watching import watching
from scripts.benchmark.decoder import Decoder
from scripts.benchmark.decoding_measures import Measure, Step, weight_bytes

_LENGTHS = 8  # that the tokens cycle through: a real step never has the length of the one before
_CAPACITY_STEP = 256


def _open(peer: str, model: Path) -> tuple[ort.InferenceSession, Callable[[np.ndarray], ort.OrtValue]]:
    """A session, and what copies an array into its provider's memory."""
    if peer == "cpu":
        return ort.InferenceSession(model, providers=["CPUExecutionProvider"]), ort.OrtValue.ortvalue_from_numpy
    if peer == "webgpu":
        from scripts.benchmark.peers import webgpu_session

        session, device = webgpu_session(model)
        memory = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT)

        def upload(array: np.ndarray) -> ort.OrtValue:
            value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, memory_info=memory)
            ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [value])
            return value

        return session, upload
    options = opencl.session_options(device_tensors=True, on_error="raise")
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return ort.InferenceSession(model, options), opencl.to_device


def _capacity(measure: Measure) -> int:
    return -(-(measure.length + _LENGTHS) // _CAPACITY_STEP) * _CAPACITY_STEP


class Runner:
    def __init__(self, peer: str, model: Path, sizes: Decoder) -> None:
        self._peer, self._model, self._sizes = peer, model, sizes
        self._session, self._upload = _open(peer, model)
        self._cache_bytes = 0

    def steps(self, measure: Measure) -> dict[str, Step]:
        sizes, binding = self._sizes, self._session.io_binding()
        logits = np.empty((measure.batch, 1, sizes.vocabulary), sizes.dtype)
        binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
        presents, held = [output.name for output in self._session.get_outputs()[1:]], []
        for present, array in zip(presents, measure.caches(sizes, _capacity(measure)), strict=True):
            held.append(self._upload(array))
            binding.bind_ortvalue_input(present.replace("present", "past_key_values"), held[-1])
            binding.bind_ortvalue_output(present, held[-1])
        self._cache_bytes += measure.cache_bytes(sizes, _capacity(measure))
        text, lengths = measure.text(sizes), range(_LENGTHS if measure.context else 1)
        masks = itertools.cycle([np.ones((measure.batch, measure.length + more), np.int64) for more in lengths])

        def step(_held: object = held) -> np.ndarray:
            binding.bind_cpu_input("input_ids", text)
            binding.bind_cpu_input("attention_mask", next(masks))
            self._session.run_with_iobinding(binding)
            return logits[:, 0]

        return {"default": step}

    def facts(self, step: Step, with_kernels: bool) -> dict[str, Any]:
        """The memory is that of all measures together."""
        if self._peer != "opencl":
            return {}
        executors = []
        with opencl.trace() as counters, watching(observers.on_run, lambda executor, _: executors.append(executor)):
            step()
        assert counters.dispatches > 0 and counters.downloads == 1 and not counters.fallbacks
        least = sum(weight_bytes(self._model).values()) + self._cache_bytes
        facts = {"launches": counters.dispatches, "memory": counters.peak_device_bytes / least}
        return facts | ({"kernels": _kernel_times(executors[0], step)} if with_kernels else {})


def _kernel_times(executor: Any, step: Step) -> dict[str, list[float]]:
    """Microseconds of each launch. Launches are of one kind if they do the same in different layers."""
    for _ in range(2):
        with executor.timing() as launches:
            step()
    times = defaultdict(list)
    for launch in launches:
        nodes = dict.fromkeys(name.partition(".")[2] or name for name in launch.nodes if not name.startswith("value"))
        times[f"{launch.name} ({' '.join(nodes)})"].append((launch.end_ns - launch.start_ns) / 1000)
    return dict(times)
