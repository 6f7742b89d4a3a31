"""One process of the benchmark, so that no peer can disturb or crash another. It answers in JSON lines."""

import importlib
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from scripts.benchmark import peers
from scripts.benchmark.cases import Case, Recording

TOLERANCES = {"fp32": 1e-4, "tf32": 2e-2, "fp16": 2e-2}
_WARM_UP_SHARE = 0.25


def _prepare(case: Case, peer: str) -> peers.Prepared:
    engine, *variants = peer.split(":")
    if engine.startswith("torch-"):
        from scripts.benchmark import torch_peers

        return torch_peers.prepare(case, engine.removeprefix("torch-"), *variants)
    feeds = case.load().calls[0]
    prepared = getattr(peers, engine)(case, feeds, *variants)
    for run in prepared.settings.values():
        run(feeds)
    return prepared


def _time(run: peers.Run, recording: Recording, seconds: float) -> dict[str, Any]:
    """Repeat a fixed size for `seconds`, or run each new size once."""
    first = recording.calls[0]
    start = time.perf_counter()
    while time.perf_counter() - start < seconds * _WARM_UP_SHARE:
        run(first)
    fixed = len(recording.calls) == 1
    durations, outputs = [], {}
    start = time.perf_counter()
    for call in itertools.repeat(0) if fixed else range(1, len(recording.calls)):
        before = time.perf_counter()
        outputs[call] = run(recording.calls[call])
        after = time.perf_counter()
        durations.append(1000 * (after - before))
        if fixed and after - start > seconds and len(durations) >= 5:
            break
    errors = [recording.error(call, output) for call, output in outputs.items()]
    return {
        "ms": statistics.median(durations),
        "mean_ms": statistics.mean(durations),
        "calls": len(durations),
        "error": max(errors) if all(error == error for error in errors) else float("inf"),
    }


def _measure(case: Case, prepared: peers.Prepared, seconds: float) -> dict[str, Any]:
    recording = case.load()
    tolerance = max(recording.tolerance, TOLERANCES[prepared.precision])
    timings = {name: _time(run, recording, seconds) for name, run in prepared.settings.items()}
    best = min(timings, key=lambda name: (timings[name]["error"] > tolerance, timings[name]["ms"]))
    return {
        **timings[best],
        "correct": timings[best]["error"] <= tolerance,
        "setting": best,
        "settings_ms": {name: timing["ms"] for name, timing in timings.items()},
        "device": prepared.device,
        **prepared.facts(),
    }


def _import_provider() -> dict[str, float]:
    """All that a first session imports."""
    start = time.perf_counter()
    importlib.import_module("onnxruntime_ep_opencl.api.registration")
    importlib.import_module("onnxruntime_ep_opencl.plugin.claims").import_runtime(None)
    return {"import_s": time.perf_counter() - start}


def _first_result(case: Case, peer: str) -> float:
    """Seconds from importing the engine, with onnxruntime already loaded, to its first output."""
    engine, *variants = peer.split(":")
    feeds = case.load().calls[0]
    start = time.perf_counter()
    prepared = getattr(peers, engine)(case, feeds, *variants)
    if engine != "opencl":  # which has run once, to prove its placement
        prepared.settings["default"](feeds)
    return time.perf_counter() - start


def main() -> None:
    task = json.loads(sys.argv[1])
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    case = Case(task["case"], Path(task["folder"]))

    def reply(**fields: Any) -> None:
        print(json.dumps(fields), file=replies, flush=True)

    if task["action"] == "record":
        case.record(task["skeletons"] and Path(task["skeletons"]), task["threads"])
        reply()
    elif task["action"] == "import":
        reply(**_import_provider())
    elif task["action"] in ("first_cold_s", "first_warm_s"):
        reply(**{task["action"]: _first_result(case, task["peer"])})
    elif task["action"] == "after_import_s":
        reply(**_import_provider(), after_import_s=_first_result(case, task["peer"]))
    else:
        prepared = _prepare(case, task["peer"])
        reply()
        if sys.stdin.readline():
            reply(**_measure(case, prepared, task["seconds"]))


if __name__ == "__main__":
    main()
