"""The provider leaves the process that it runs in as it found it."""

import os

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
