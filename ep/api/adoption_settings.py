"""The environment through which `adopt` and `ort-opencl run` reach child processes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxruntime_ep_opencl.common.options import Options, as_text

MODE_VARIABLE = "ORT_OPENCL_ADOPT"
LOG_VARIABLE = "ORT_OPENCL_ADOPT_LOG"
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def environment_for(small_models: bool, provider_options: Mapping[str, Any]) -> dict[str, str]:
    Options.resolve(provider_options)
    others = [
        entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _STARTUP_FOLDER)
    ]
    return {
        "PYTHONPATH": os.pathsep.join([_STARTUP_FOLDER, *others]),
        MODE_VARIABLE: "all" if small_models else "large",
        **{
            f"ORT_OPENCL_{name.upper()}": as_text(value)
            for name, value in provider_options.items()
            if value is not None
        },
    }
