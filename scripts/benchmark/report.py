"""Results as Markdown tables."""

import statistics
from typing import Any

type Results = dict[str, dict[str, dict[str, Any]]]
"""By model, then by peer."""
_FIRST_RESULT = {
    "first_cold_s": "cold s",
    "first_warm_s": "warm s",
    "import_s": "imports alone s",
    "after_import_s": "warm after imports s",
}


def _table(title: str, header: list[str], rows: list[list[str]]) -> str:
    widths = [max(len(row[column]) for row in [header, *rows]) for column in range(len(header))]
    lines = [header, ["-" * width for width in widths], *rows]
    padded = (" | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in lines)
    return "\n".join([title, "", *(f"| {line} |" for line in padded)])


def cell(result: dict[str, Any] | None) -> str:
    if not result:
        return ""
    if "ms" not in result:
        return "failed"
    milliseconds = f"{result['ms']:.3g}" if result["ms"] < 100 else f"{result['ms']:.0f}"
    return milliseconds if result["correct"] else f"{milliseconds} WRONG {result['error']:.1g}"


def _times_slower(results: Results, peer: str, baseline: str) -> str:
    pairs = [(row.get(peer, {}), row.get(baseline, {})) for row in results.values()]
    ratios = [theirs["ms"] / ours["ms"] for theirs, ours in pairs if theirs.get("correct") and ours.get("correct")]
    return f"{statistics.geometric_mean(ratios):.2f} ({len(ratios)} models)" if ratios else ""


def _details(model: str, peer: str, result: dict[str, Any]) -> list[str]:
    seconds = [f"{result[key]:.2f}" if key in result else "" for key in _FIRST_RESULT]
    mebibytes = [f"{result[key] / 2**20:.0f}" for key in ("peak_device_bytes", "file_bytes")]
    counts = [str(result[key]) for key in ("dispatches", "waits", "compilations")]
    return [model, peer, f"{result['error']:.1e}", *counts, *mebibytes, *seconds]


def render(results: Results, peers: list[str]) -> str:
    every = [(model, peer, result) for model, row in results.items() for peer, result in row.items()]
    timings = [
        [peer, *(cell(row.get(peer)) for row in results.values()), _times_slower(results, peer, peers[0])]
        for peer in peers
    ]
    parts = [_table("Median milliseconds", ["", *results, f"geometric mean / {peers[0]}"], timings)]
    if details := [_details(*entry) for entry in every if "dispatches" in entry[2]]:
        header = ["", "", "error", "launches", "waits", "builds", "peak MiB", "file MiB", *_FIRST_RESULT.values()]
        parts.append(_table("This provider", header, details))
    parts.append("Devices: " + "; ".join(sorted({result["device"] for *_, result in every if "device" in result})))
    parts += [f"{model}, {peer}: {result['failure']}" for model, peer, result in every if "failure" in result]
    return "\n\n".join(parts)
