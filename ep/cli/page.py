"""The HTML page of `ort-opencl explain`."""

from collections import Counter
from typing import Any

import jinja2

from onnxruntime_ep_opencl.cli.output import commonest, counted, size_text
from onnxruntime_ep_opencl.cli.placement import Step, total_bytes


def render(summary: dict[str, Any], steps: list[Step]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxruntime_ep_opencl.cli"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(commonest=commonest, counted=counted, size=size_text, bytes=total_bytes, tally=Counter)
    return environment.get_template("explain.html").render(summary, steps=steps)
