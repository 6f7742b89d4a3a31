"""Choosing the provider in ONNX Runtime GenAI, which loads a copy of ONNX Runtime of its own."""

import os
from typing import Any

from onnxruntime_ep_opencl.api.registration import get_ep_name, get_library_path
from onnxruntime_ep_opencl.common.options import Options, as_text


def genai_config(model: Any, **options: Any) -> Any:
    """An `onnxruntime_genai.Config` that runs on the provider, with these provider options.

    `model` is the model's folder, or a Config to change.
    """
    import onnxruntime_genai as og

    Options.resolve(options)
    config = model if isinstance(model, og.Config) else og.Config(os.fspath(model))
    try:
        og.register_execution_provider_library(get_ep_name(), get_library_path())
    except RuntimeError as refusal:  # GenAI has no way to ask
        if "already registered" not in str(refusal):
            raise
    config.clear_providers()
    config.append_provider(get_ep_name())
    for name, value in options.items():
        if value is not None:
            config.set_provider_option(get_ep_name(), name, as_text(value))
    return config
