"""Python runs this at start-up when `adopt` or `ort-opencl run` has put its folder on PYTHONPATH.

It waits for the program to import onnxruntime, so that other Python processes pay nothing.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any


class AfterOnnxRuntime:
    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in _PATCHES:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, None) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: ModuleType) -> None:
                execute(module)
                if importlib.util.find_spec("onnxruntime_ep_opencl"):  # a child may run in another environment
                    _PATCHES[name](module)

            spec.loader.exec_module = execute_and_wrap
        return spec


def _patch_at_first_session(onnxruntime: Any) -> None:
    """Not sooner, because it may be one of the provider's own half-imported modules that imports onnxruntime."""
    session_class = onnxruntime.InferenceSession

    def first_init(*arguments: Any, **keywords: Any) -> None:
        from onnxruntime_ep_opencl.api import adoption

        adoption.patch_sessions()
        adoption.init_session(*arguments, **keywords)

    first_init.replaced_init = session_class.__init__  # type: ignore[attr-defined]
    session_class.__init__ = first_init


def _patch_genai(genai: Any) -> None:
    from onnxruntime_ep_opencl.api import adoption

    adoption.patch_genai(genai)


_PATCHES = {"onnxruntime": _patch_at_first_session, "onnxruntime_genai": _patch_genai}


def _run_the_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec(
        "sitecustomize", [p for p in sys.path if os.path.abspath(p) != here]
    )
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, AfterOnnxRuntime())
    _run_the_hidden_sitecustomize()
