"""Draws a benchmark's JSON as bars: `python -m scripts.benchmark.chart RESULTS.json CHART.svg [MODEL...]`."""

import json
import sys
from html import escape
from pathlib import Path
from typing import Any

from scripts.benchmark.report import Results

_ENGINES = {
    "opencl": ("this provider", "#0969da"),
    "torch-compiled": ("compiled PyTorch", "#e16f24"),
    "webgpu": ("WebGPU provider", "#8c959f"),
}
_LEFT, _LONGEST, _BAR, _GAP = 130, 400, 17, 14


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _times(row: dict[str, Any], peer: str) -> list[float]:
    """WebGPU's variants are settings of one engine; those of the others are other precisions."""
    variants = [name for name in row if name == peer or (peer == "webgpu" and name.startswith(peer))]
    return [row[name]["ms"] for name in variants if row[name].get("correct")]


def draw(results: Results) -> str:
    parts, y = [_text(_LEFT, 20, "Runs a second at float32, relative to the fastest; longer is better")], 32
    for model, row in results.items():
        times = {peer: min(found) for peer in _ENGINES if (found := _times(row, peer))}
        parts.append(_text(_LEFT - 8, y + 12, model, "end"))
        for peer, time in times.items():
            (name, colour), length = _ENGINES[peer], _LONGEST * min(times.values()) / time
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{length:.0f}" height="{_BAR - 3}" fill="{colour}"/>')
            parts.append(_text(_LEFT + length + 6, y + 12, f"{time:.3g} ms, {name}"))
            y += _BAR
        y += _GAP
    size = f'width="{_LEFT + _LONGEST + 200}" height="{y}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    source, target, *models = sys.argv[1:]
    everything = json.loads(Path(source).read_text())
    Path(target).write_text(draw({model: everything[model] for model in models or everything}))
