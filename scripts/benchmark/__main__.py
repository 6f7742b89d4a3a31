"""Time this provider and its peers, host array to host array, and check every output that is timed.

Exports and compiles run side by side. Timing follows, one process at a time, while the others sleep.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import platformdirs

from scripts.benchmark import report
from scripts.benchmark.cases import GROUPS, Case

CORES = os.cpu_count() or 1
PEER_GROUPS = {
    "ours": ["opencl", "opencl:tf32", "opencl:fp16"],
    "torch": ["torch-eager", "torch-compiled", "torch-compiled:tf32", "torch-compiled:fp16"],
    "torch-fp16": ["torch-graph:fp16", "torch-compiled:fp16"],
    "webgpus": ["webgpu", "webgpu:capture", "webgpu:nchw"],
}
_SETTLING_SECONDS = 2  # for the compile workers of a finished process to give up their contexts
_CACHE_VARIABLES = ("ORT_OPENCL_CACHE_DIR", "CUDA_CACHE_PATH", "POCL_CACHE_DIR")


class Job:
    """A child process. Whatever goes wrong in it comes back as a result with a `failure`."""

    def __init__(self, arguments: argparse.Namespace, environment: dict[str, str], **task: Any) -> None:
        self._timeout = arguments.timeout
        self._log = arguments.folder / "logs" / f"{task['case']}-{task.get('peer', '')}.log".replace(":", "-")
        task |= {"folder": str(arguments.folder), "skeletons": arguments.skeletons, "seconds": arguments.seconds}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "scripts.benchmark.job", json.dumps(task)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | environment,
            )
        self.answer = self._read()

    def finish(self, go_on: bool = False) -> dict[str, Any]:
        assert self._process.stdin
        if go_on and self._process.poll() is None:
            os.write(self._process.stdin.fileno(), b"\n")
        if go_on and "failure" not in self.answer:
            self.answer = self._read()
        self._process.kill()
        self._process.communicate()
        return self.answer

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout
        watchdog = threading.Timer(self._timeout, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        line = self._process.stdout.readline()
        watchdog.cancel()
        if line:
            return json.loads(line)
        last_lines = " / ".join(self._log.read_text(errors="replace").strip().splitlines()[-2:])
        return {"failure": f"status {self._process.wait()}: {last_lines[-400:]}"}


def _applies(case: Case, peer: str) -> bool:
    """PyTorch has no module for a published or quantised file, and a captured graph has one size."""
    if peer.startswith("torch"):
        return not (case.is_published or case.quantisation)
    return not (case.is_published and peer == "webgpu:capture")


def _prepare_wave(arguments: argparse.Namespace, wave: list[tuple[Case, str]]) -> list[Job | dict[str, Any]]:
    """A process that is ready to be timed for each pair, or why there is none."""
    builders = sum(peer.startswith("opencl") for _, peer in wave) or 1
    environment = {
        "ORT_OPENCL_COMPILE_WORKERS": str(max(2, min(8, CORES // builders))),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    missing = {case for case, _ in wave if not case.recording.exists()}

    def record(case: Case) -> dict[str, Any]:
        threads = max(2, CORES // len(missing))
        return Job(arguments, environment, action="record", case=case.name, threads=threads).finish()

    def prepare(pair: tuple[Case, str]) -> Job | dict[str, Any]:
        case, peer = pair
        if case in recordings and not peer.startswith("torch") and recordings[case].result():
            return recordings[case].result()
        return Job(arguments, environment, action="time", case=case.name, peer=peer)

    with ThreadPoolExecutor(arguments.jobs) as threads:
        recordings: dict[Case, Future] = {case: threads.submit(record, case) for case in missing}
        return list(threads.map(prepare, wave))


def _first_results(arguments: argparse.Namespace, case: Case, peer: str) -> dict[str, Any]:
    """Fresh processes on a quiet machine: with empty caches, the driver's included, then with warm ones.

    The last imports first, and times the two parts apart. Python's bytecode is written beforehand, as `pip install`
    does, into a folder of the benchmark's: some installers leave it out.
    """
    found: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        environment = {variable: str(Path(folder, variable)) for variable in _CACHE_VARIABLES}
        environment |= {"PYTHONPYCACHEPREFIX": str(arguments.folder / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}
        for action in ("import", "first_cold_s", "first_warm_s", "after_import_s"):
            found |= Job(arguments, environment, action=action, case=case.name, peer=peer).finish()
            if action == "first_cold_s":
                time.sleep(_SETTLING_SECONDS)
    return found


def _expand(names: str, groups: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(groups.get(name, [name]) for name in names.split(","))))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.benchmark", description=__doc__)
    add = parser.add_argument
    add("--models", default="main", help=f"cases such as resnet50-8 or bert-2x64, and groups: {GROUPS}")
    add(
        "--peers",
        default="opencl,cpu",
        help=f"cpu, opencl[:PRECISION][:PROFILE], and these or their groups: {PEER_GROUPS}",
    )
    add("--first-result", action="store_true", help="also time the first peer's first result, cold and warm")
    add("--folder", type=Path, default=platformdirs.user_cache_path("onnxruntime-ep-opencl-benchmark"))
    add("--skeletons", help="a folder written by scripts.benchmark.published, in place of downloads")
    add("--json", type=Path, help="a file for all results, rewritten after each")
    add("--seconds", type=float, default=0.5, help="how long to time each setting")
    add("--jobs", type=int, default=CORES, help="processes that export or compile at once")
    add("--timeout", type=float, default=240, help="seconds for one export, compile or timing")
    return parser.parse_args()


def main() -> None:
    arguments = _parse_arguments()
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    (arguments.folder / "logs").mkdir(parents=True, exist_ok=True)
    cases = [Case(name, arguments.folder) for name in _expand(arguments.models, GROUPS)]
    peers = _expand(arguments.peers, PEER_GROUPS)
    pairs = [(case, peer) for case in cases for peer in peers if _applies(case, peer)]
    pairs.sort(key=lambda pair: not pair[1].startswith("torch-compiled"))  # the slowest to prepare start first
    results: report.Results = {case.name: {} for case in cases}
    start = time.perf_counter()

    def note(case: Case, peer: str, result: dict[str, Any]) -> None:
        entry = results[case.name].setdefault(peer, {})
        entry.update(result)
        print(f"[{time.perf_counter() - start:4.0f} s] {case.name} {peer}: {report.cell(entry)}", file=sys.stderr)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))

    wave_size = 3 * arguments.jobs  # every waiting process holds its model and a context
    for first in range(0, len(pairs), wave_size):
        wave = pairs[first : first + wave_size]
        for (case, peer), job in zip(wave, _prepare_wave(arguments, wave), strict=True):
            note(case, peer, job.finish(go_on=True) if isinstance(job, Job) else job)
    for case in cases if arguments.first_result else []:
        note(case, peers[0], _first_results(arguments, case, peers[0]))
    print(report.render(results, peers))
    ours = [result for row in results.values() for peer, result in row.items() if peer.startswith("opencl")]
    sys.exit(0 if all(result.get("correct") for result in ours) else 1)


if __name__ == "__main__":
    main()
