"""Times decoders with random weights: a prompt of 512, a token at contexts of 128 and 8,000, and 16 sequences.

Every peer gets the same tokens and cache, and its logits are compared with the reference's. Each runs in a process of
its own. They are prepared side by side, and timed one at a time.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmark.decoder import MODELS, Decoder, save
from scripts.benchmark.decoding_measures import MEASURES, Step

_PEERS = "opencl", "torch", "cpu", "webgpu"
_SECONDS = 0.4
_prepared: dict[str, tuple[Any, dict[str, Step]] | str] = {}
"""In a peer's process: for each measure its runner and its steps by setting, or why it failed."""


def _failure(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[-600:]}"


def _prepare(peer: str, model: Path, sizes: Decoder, measures: list[str]) -> tuple[float, dict[str, Any]]:
    """The seconds that it took, and the logits by measure and setting."""
    start, logits = time.perf_counter(), {}
    if peer == "torch":
        from scripts.benchmark.decoding_torch import Runner
    elif peer == "float32":
        from scripts.benchmark.decoding_torch import Reference as Runner
    else:
        from scripts.benchmark.decoding_ort import Runner
    runner = Runner(peer, model, sizes)
    for name in measures:
        try:
            steps = runner.steps(MEASURES[name])
            logits[name] = {setting: step().astype(np.float32) for setting, step in steps.items()}
            _prepared[name] = runner, steps
        except Exception as error:
            _prepared[name] = _failure(error)
    return time.perf_counter() - start, logits


def _median_ms(step: Step, most: int) -> float:
    durations: list[float] = []
    while len(durations) < 4 or (len(durations) < most and sum(durations) < _SECONDS):
        start = time.perf_counter()
        step()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations[len(durations) // 4 :])


def _time(name: str, most: int, with_kernels: bool) -> dict[str, Any]:
    if isinstance(prepared := _prepared[name], str):
        raise RuntimeError(prepared)
    runner, steps = prepared
    ms, best = min((_median_ms(step, most), setting) for setting, step in steps.items())
    return {"ms": ms, "setting": best, **runner.facts(steps[best], with_kernels)}


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _reference(peer: str, model: Path, sizes: Decoder, measures: list[str]) -> dict[str, Any]:
    with _process() as process:
        return process.submit(_prepare, peer, model, sizes, measures).result()[1]


def _tolerance(peer: str, reference: str, sizes: Decoder) -> float:
    rounds_to_8_bits = sizes.int4 and not sizes.half and not {peer, reference}.isdisjoint({"cpu", "webgpu"})
    return 0.1 if peer == "torch" or rounds_to_8_bits else 2e-2 if sizes.half else 1e-4


def _show(label: str, result: dict[str, Any], peak: float | None) -> None:
    words = [f"{label:<22}{result['ms']:9.3f} ms", f"{result['bandwidth']:6.0f} GB/s"]
    words += [f"{result['bandwidth'] / peak:4.0%} of the peak"] if peak else []
    words += [f"error {result['error']:.1e}" + ("" if result["correct"] else " WRONG")]
    if "launches" in result:
        words += [f"{result['launches']} launches", f"memory {result['memory']:.3f} times weights and cache"]
    print(*words, *{result["setting"]} - {"default"}, sep="  ", flush=True)
    for kernel, times in sorted(result.get("kernels", {}).items(), key=lambda item: -sum(item[1])):
        print(f"    {sum(times):9.1f} us = {len(times):3} x {statistics.mean(times):8.1f}  {kernel}")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.benchmark.decoding", description=__doc__)
    lists = {"models": (MODELS, ["135m-4"]), "peers": (_PEERS, ["opencl"]), "measures": (MEASURES, list(MEASURES))}
    for option, (known, default) in lists.items():
        parser.add_argument(f"--{option}", type=lambda text: text.split(","), default=default, help=",".join(known))
    parser.add_argument(
        "--reference", choices=["cpu", "float32"], default="cpu", help="the CPU provider, or PyTorch in float32"
    )
    parser.add_argument("--layers", type=int, help="instead of each model's own number")
    parser.add_argument("--tokens", type=int, default=64, help="the most steps to time")
    parser.add_argument("--bandwidth", type=float, help="the peak of the device's memory in GB/s")
    parser.add_argument("--kernels", action="store_true", help="print the provider's device time by kernel")
    arguments = parser.parse_args()
    for option, (known, _) in lists.items():
        if unknown := set(getattr(arguments, option)) - set(known):
            parser.error(f"unknown {option}: {', '.join(sorted(unknown))}")
    return arguments


def _report(
    arguments: argparse.Namespace, name: str, peer: str, process: ProcessPoolExecutor, outcomes: Any, *model: Any
) -> bool:
    """Times one prepared peer, and returns whether it was right in every measure."""
    (prepared, reference), (path, sizes), correct = outcomes, model, True
    if error := prepared.exception():
        print(f"{name} {peer} failed: {_failure(error)}", flush=True)
        return False
    seconds, logits = prepared.result()
    print(f"{name} {peer} was ready after {seconds:.1f} s")
    references = {} if reference.exception() else reference.result()
    for measure in arguments.measures:
        try:
            result = process.submit(_time, measure, arguments.tokens, arguments.kernels).result()
        except Exception as error:
            print(f"{name} {peer} {measure} failed: {_failure(error)}", flush=True)
            correct = False
            continue
        got = logits[measure][result["setting"]]
        expected = references[measure]["default"] if measure in references else np.full_like(got, np.nan)
        errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
        result["error"] = np.median(errors) if sizes.experts else errors.max()  # rounding may tip a router's choice
        result["correct"] = result["error"] <= _tolerance(peer, arguments.reference, sizes)
        result["bandwidth"] = MEASURES[measure].bytes_read(sizes, path) / result["ms"] / 1e6
        _show(f"{name} {peer} {measure}", result, arguments.bandwidth)
        correct &= bool(result["correct"])
    return correct


def main() -> None:
    arguments, succeeded = _arguments(), True
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the processes already fill the cores
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(MODELS)) as threads:
        runs, references = [], {}
        for name in arguments.models:
            sizes = replace(MODELS[name], layers=arguments.layers or MODELS[name].layers)
            model = save(sizes, Path(folder, name)), sizes
            references[name] = threads.submit(_reference, arguments.reference, *model, arguments.measures)
            for peer in arguments.peers:
                process = _process()
                prepared = process.submit(_prepare, peer, *model, arguments.measures)
                runs.append((name, peer, process, (prepared, references[name]), *model))
        wait([outcome for run in runs for outcome in run[3]])
        for name, reference in references.items():
            if error := reference.exception():
                print(f"{name} has no reference: {_failure(error)}")
        for run in runs:
            succeeded &= _report(arguments, *run) or run[1] != "opencl"
        list(threads.map(ProcessPoolExecutor.shutdown, [run[2] for run in runs]))
    raise SystemExit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
