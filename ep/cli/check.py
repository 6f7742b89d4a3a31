"""`ort-opencl check`."""

import io
import itertools
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from onnxruntime_ep_opencl.cli.bench import exactness_text
from onnxruntime_ep_opencl.cli.errors import CommandError
from onnxruntime_ep_opencl.cli.locate import Finding, Search, tolerance_for
from onnxruntime_ep_opencl.cli.output import counted, say, show_json
from onnxruntime_ep_opencl.cli.workload import DEFAULT_TOLERANCES, Values, Workload, require_launches, write_file
from onnxruntime_ep_opencl.common import tracing
from onnxruntime_ep_opencl.common.compare import distance, distance_text
from onnxruntime_ep_opencl.common.messages import one_line
from onnxruntime_ep_opencl.partition.graph.model_file import save_model


@dataclass
class Report:
    tolerance: float
    verdict: str = "match"
    """match, random, ill-conditioned, cpu-inexact or fault."""
    differences: dict[str, float] = field(default_factory=dict)
    failure: str | None = None
    """What the device raised, if it gave no outputs."""
    random_nodes: list[str] = field(default_factory=list)
    cpu_self_difference: float | None = None
    exact_difference: float | None = None
    """From the CPU provider without its shortcuts."""
    findings: list[dict[str, object]] = field(default_factory=list)
    reproducer: str | None = None


def run_check(workload: Workload, tolerance: float | None, folder: Path, as_json: bool) -> int:
    if not folder.is_dir():
        raise CommandError(f"--save {str(folder)!r} is not a folder")
    report = Report(DEFAULT_TOLERANCES[workload.precision] if tolerance is None else tolerance)
    reference = workload.cpu_session()
    outputs = workload.run_on_cpu(reference)
    expected = {output.name: value for output, value in zip(reference.get_outputs(), outputs, strict=True)}
    results = _run_on_device(workload, expected, report)
    if not (_agree(results, expected, report) or _is_the_cpu_inexact(workload, results, report)):
        if not as_json:
            say("The outputs differ. Looking for the first node that does...", stderr=True)
        _diagnose(workload, expected, report, folder)
    if as_json:
        show_json(asdict(report))
    else:
        _show(workload, report)
    return int(report.verdict == "fault")


def _run_on_device(workload: Workload, expected: Values, report: Report) -> Values:
    """Nothing if it fails."""
    session = workload.device_session()
    try:
        with tracing.trace() as counters:
            results = dict(zip(expected, session.run(list(expected), workload.feeds), strict=True))
    except Exception as error:
        report.failure = one_line(error)
        return {}
    require_launches(counters.dispatches)
    report.differences = {name: distance(result, expected[name]) for name, result in results.items()}
    return results


def _agree(results: Values, expected: Values, report: Report) -> bool:
    return not report.failure and all(
        distance(results[name], value) <= tolerance_for(value, report.tolerance) for name, value in expected.items()
    )


def _is_the_cpu_inexact(workload: Workload, results: Values, report: Report) -> bool:
    if not report.failure:
        exact = workload.exact_outputs()
        report.exact_difference = max(distance(results[name], value) for name, value in exact.items())
        if _agree(results, exact, report):
            report.verdict = "cpu-inexact"
    return report.verdict == "cpu-inexact"


def _diagnose(workload: Workload, expected: dict[str, np.ndarray], report: Report, folder: Path) -> None:
    search = Search(workload, report.tolerance)
    findings = search.run()
    report.random_nodes = [node.name or node.op_type for node in search.random_nodes]
    report.findings = [finding.summary() for finding in findings]
    if not report.random_nodes:
        report.cpu_self_difference = max(distance(search.values[name], value) for name, value in expected.items())
    if findings and findings[-1].is_fault:
        report.verdict = "fault"
        report.reproducer = str(_save_reproducer(search, findings[-1], folder, workload.path.stem))
    elif report.failure:
        report.verdict = "fault"
    elif findings and all(finding.is_cpu_inexact for finding in findings):
        report.verdict = "cpu-inexact"
    elif findings:
        report.verdict = "ill-conditioned"
    elif report.random_nodes:
        report.verdict = "random"
    else:
        # The device agrees with the unoptimised CPU provider, so only the CPU's own spread can excuse it.
        spread = (report.cpu_self_difference or 0) + report.tolerance
        report.verdict = "ill-conditioned" if max(report.differences.values()) <= 2 * spread else "fault"


def _save_reproducer(search: Search, finding: Finding, folder: Path, stem: str) -> Path:
    names = (folder / f"{stem}.fault{number}.onnx" for number in itertools.count(1))
    path = next(name for name in names if not name.exists() and not name.with_suffix(".npz").exists())
    model, feeds = search.smallest_failing_model(finding)
    archive = io.BytesIO()
    np.savez(archive, **feeds)
    save_model(model, path, set(), force=False)
    write_file(path.with_suffix(".npz"), archive.getvalue())
    return path


def _show(workload: Workload, report: Report) -> None:
    say(f"{workload.path.name} on {workload.device.info.name}, {workload.precision}, with {workload.describe_feeds()}")
    for name, difference in report.differences.items():
        say(f"  {name} differs {distance_text(difference)}" if difference else f"  {name} is identical")
    if report.failure:
        say(f"  the device failed: {report.failure}")
    if report.random_nodes:
        names = ", ".join(report.random_nodes[:3])
        say(f"{counted(len(report.random_nodes), 'random node')} ({names}) cannot match; the rest got the CPU's draws.")
    for finding in report.findings:
        cause = "is wrong" if finding["is_fault"] else "magnifies rounding errors"
        cause = "is inexact on the CPU provider" if finding["is_cpu_inexact"] else cause
        say(f"The {finding['op_type']} node {finding['node']!r} {cause}: {finding['detail']}")
    if (report.cpu_self_difference or 0) > report.tolerance:
        say(f"The CPU provider's optimisation levels differ {distance_text(report.cpu_self_difference or 0)}.")
    if report.verdict == "cpu-inexact" and not report.findings:
        say(exactness_text(workload, report.exact_difference or 0))
    if report.reproducer:
        archive = Path(report.reproducer).with_suffix(".npz")
        say(f"Saved {report.reproducer}, which reproduces it with --inputs {archive}")
    conclusions = {
        "match": f"OK: the outputs match the CPU provider within {report.tolerance:g} (relative L2).",
        "random": "OK: the outputs differ only because the model is random.",
        "ill-conditioned": "No fault found: the model is ill-conditioned on these inputs. Try real ones (--inputs).",
        "cpu-inexact": "OK: the outputs differ because the CPU provider is the less exact of the two.",
        "fault": "FAULT: the device's results are wrong. The option cpu_nodes keeps a node on the CPU.",
    }
    say(conclusions[report.verdict])
