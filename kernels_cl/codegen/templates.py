"""The kernels' templates."""

import jinja2

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("onnxruntime_ep_opencl.kernels_cl", "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


def keep_compiled_templates(cache: jinja2.BytecodeCache) -> None:
    TEMPLATES.bytecode_cache = cache
