"""Runs ONNX's node suite on the device, and compares with the cases that the CPU provider passes.

It fails if one of those cases gives a wrong result or an error. A case that is left to the CPU is run once more with
fallback allowed, and must pass there.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.watching import watching
from onnxruntime_ep_opencl.device.devices import open_device

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
_TABLE_HEADING = "## ONNX's node suite\n"
_ABSOLUTE_FLOOR = 1e-6
_CASES_IN_A_TASK = 8


@dataclass(frozen=True)
class Case:
    name: str
    operator: str
    model: bytes
    runs: Sequence[tuple[dict[str, Any], list[Any]]]
    rtol: float
    atol: float


@dataclass(frozen=True)
class Outcome:
    name: str
    operator: str
    verdict: str
    """device, mixed (right, with nodes on the CPU), failed, or skipped (the CPU provider does not pass)."""
    details: list[str] = field(default_factory=list)


def collect_cases(pattern: str) -> list[Case]:
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        found = collect_testcases(None)
    operators = {case.name: case.model.graph.node[-1].op_type for case in found}
    cases = []
    for case in found:
        operator = operators.get(case.name.partition("_expanded")[0], operators[case.name])
        if re.search(pattern, case.name, re.IGNORECASE):
            names = [value.name for value in case.model.graph.input]
            runs = [
                (dict(zip(names, map(_as_array, inputs), strict=False)), list(map(_as_array, outputs)))
                for inputs, outputs in case.data_sets
            ]
            cases.append(Case(case.name, operator, case.model.SerializeToString(), runs, case.rtol, case.atol))
    return cases


def _as_array(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and issubclass(value.dtype.type, np.floating | np.integer | np.bool_)


def _failure(case: Case, options: ort.SessionOptions, **arguments: Any) -> str | None:
    try:
        session = ort.InferenceSession(case.model, options, enable_fallback=False, **arguments)
        for feeds, expected in case.runs:
            for result, wanted in zip(session.run(None, feeds), expected, strict=True):
                if wanted.dtype.kind == "f":
                    np.testing.assert_allclose(result, wanted, case.rtol, max(case.atol, _ABSOLUTE_FLOOR), strict=True)
                else:
                    np.testing.assert_array_equal(result, wanted, strict=True)
    except Exception as error:
        return " ".join(str(error).split())[:600]
    return None


def judge(case: Case) -> Outcome:
    outcome = partial(Outcome, case.name, case.operator)
    ort.set_default_logger_severity(4)
    is_comparable = all(_is_numeric(wanted) for _, expected in case.runs for wanted in expected)
    if not is_comparable or _failure(case, ort.SessionOptions(), providers=["CPUExecutionProvider"]):
        return outcome("skipped")
    options, reasons = opencl.session_options(on_error="raise", compile_workers=1), set()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    failure = _failure(case, options)
    if failure is None:
        return outcome("device")
    if "fallback to CPU EP has been explicitly disabled" in failure:
        with watching(observers.on_carved, lambda model, groups, refused: reasons.update(refused.values())):
            failure = _failure(case, opencl.session_options(on_error="raise", compile_workers=1))
    return outcome("failed", [failure]) if failure else outcome("mixed", sorted(reasons))


def summary(outcomes: Sequence[Outcome]) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes)
    return (
        f"Of {len(outcomes):,} cases, the CPU provider passes {len(outcomes) - counts['skipped']:,}. "
        f"Of those, {counts['device']:,} pass with CPU fallback disabled, "
        f"{counts['mixed']:,} pass with some nodes on the CPU, and {counts['failed']:,} fail."
    )


def table(outcomes: Sequence[Outcome]) -> str:
    by_operator = defaultdict(list)
    for outcome in outcomes:
        if outcome.verdict != "skipped":
            by_operator[outcome.operator].append(outcome)
    device = open_device(Options.resolve().device)
    lines = [
        f"Written by `python scripts/conformance.py --write` with onnx {onnx.__version__} and ONNX Runtime "
        f"{ort.__version__}, on {device.info.name.strip()} with the driver {device.listed.handle.platform.name} "
        f"(profile `{device.profile.name}`). Only cases whose outputs "
        "are tensors of NumPy's numeric types count. Each has its own tolerance, with an absolute floor of 1e-6.\n",
        summary(outcomes) + "\n",
        "| Operator | On the device | Cases | Why the others stay on the CPU |",
        "|---|---|---|---|",
    ]
    for operator, group in sorted(by_operator.items()):
        reasons = sorted({reason for outcome in group if outcome.verdict == "mixed" for reason in outcome.details})
        on_device = sum(outcome.verdict == "device" for outcome in group)
        lines.append(f"| {operator} | {on_device} | {len(group)} | {'; '.join(reasons)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names of the cases")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes to run the cases in")
    parser.add_argument("--json", type=Path, help="write the outcome of each case to this file")
    parser.add_argument("--write", action="store_true", help="write the table in docs/operators.md")
    parser.add_argument("--at-least", type=int, default=0, help="fail if fewer cases run wholly on the device")
    arguments = parser.parse_args()
    if arguments.write and arguments.pattern:
        parser.error("--write needs the whole suite")
    outcomes = []
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        for outcome in pool.map(judge, collect_cases(arguments.pattern), chunksize=_CASES_IN_A_TASK):
            outcomes.append(outcome)
            if outcome.verdict in ("mixed", "failed"):
                print(f"{outcome.verdict}: {outcome.name}: {'; '.join(outcome.details)}", flush=True)
    print(summary(outcomes))
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(outcome) for outcome in outcomes], indent=1))
    if arguments.write:
        written = PAGE.read_text(encoding="utf-8").partition(_TABLE_HEADING)[0]
        PAGE.write_text(f"{written}{_TABLE_HEADING}\n{table(outcomes)}", encoding="utf-8")
    counts = Counter(outcome.verdict for outcome in outcomes)
    return int(counts["failed"] > 0 or counts["device"] < arguments.at_least)


if __name__ == "__main__":
    sys.exit(main())
