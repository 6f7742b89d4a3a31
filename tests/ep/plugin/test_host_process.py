"""The provider leaves the process that it runs in as it found it."""

import os
import sys

import pytest

from support.helpers import run_python


def test_a_first_result_changes_no_setting_of_the_interpreter():
    run_python("""
        import gc, threading, types, warnings
        from support.helpers import *

        def settings():
            return {
                "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
                "hooks": (sys.getprofile(), sys.gettrace(), sys.excepthook, threading.excepthook, [*sys.meta_path]),
                "limits": (sys.getrecursionlimit(), sys.getswitchinterval(), threading.stack_size()),
                "environment": {name: value for name, value in os.environ.items() if name != "PYOPENCL_HOME"},
                "warnings": [entry for entry in warnings.filters if not entry[2].__module__.startswith("sympy")],
                "numpy": np.geterr(),
                "sessions": {name: getattr(ort.InferenceSession, name) for name in ("__init__", "run", "run_async")},
            }

        stand_ins = []

        def watch(event, arguments):
            if event == "import" and "sympy" in sys.modules and type(sys.modules["sympy"]) is not types.ModuleType:
                stand_ins.append(arguments[0])

        sys.addaudithook(watch)
        pauses = []
        gc.disable = lambda: pauses.append(sys._getframe(1).f_globals["__name__"])
        before = settings()
        assert_matches_cpu(layer_model(), {"x": random_array(2, 8)})
        opencl.to_device(random_array(2, 8))
        assert settings() == before, (settings(), before)
        assert not stand_ins and not pauses, (stand_ins, pauses)
    """)


@pytest.mark.skipif(os.name != "posix", reason="POSIX signals")
@pytest.mark.parametrize("cache", ["cold", "warm"])
def test_the_program_keeps_its_signal_handlers(cache, tmp_path):
    source = """
        import ctypes, signal
        from support.helpers import *

        caught, numbers = [], [signal.SIGUSR1, signal.SIGTERM, signal.SIGHUP]
        for number in numbers:
            signal.signal(number, lambda number, frame: caught.append(number))
        ctypes.pythonapi.PyOS_getsig.restype = ctypes.c_void_p
        before = [ctypes.pythonapi.PyOS_getsig(number) for number in numbers]
        assert_matches_cpu(layer_model(), {"x": random_array(2, 8)})
        assert [ctypes.pythonapi.PyOS_getsig(number) for number in numbers] == before
        for number in numbers:
            signal.raise_signal(number)
        assert caught == numbers
    """
    run_python(source, **({"ORT_OPENCL_CACHE_DIR": str(tmp_path)} if cache == "cold" else {}))


@pytest.mark.skipif(sys.platform != "linux", reason="Linux's prctl")
def test_the_provider_needs_no_memory_that_is_both_writable_and_executable():
    """A driver for the CPU does need it, so the device is left out."""
    finished = run_python("""
        import ctypes, sys
        if ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (65, 1, 0, 0, 0))):  # PR_SET_MDWE
            sys.exit(print("unsupported"))
        import pytest
        from support.helpers import *
        from onnxruntime_ep_opencl.device import devices

        devices._enumerate, feeds = devices.Listing, {"x": random_array(2, 8)}
        with pytest.warns(opencl.FallbackWarning, match="no OpenCL device"):
            session = device_session(layer_model(), whole=False, on_error="fallback")
        assert_same(session.run(None, feeds), cpu_session(layer_model()).run(None, feeds))
    """)
    if "unsupported" in finished.stdout:
        pytest.skip("this kernel cannot forbid it")
