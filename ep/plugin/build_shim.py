"""Describes the one native module: the functions by which ONNX Runtime calls the provider, and `issue_calls`."""

import runpy
import sysconfig
from pathlib import Path

from cffi import FFI

signatures = runpy.run_path(str(Path(__file__).with_name("signatures.py")))
builder = FFI()
builder.cdef("""
    extern "Python" uintptr_t create_factories(uintptr_t api_base, uintptr_t *factories, size_t *count);
""")
for signature in signatures["CALLBACKS"]:
    for number in range(signatures["CALLBACKS_OF_EACH"]):
        declaration = signatures["declaration"](signature, signatures["callback_name"](signature, number))
        builder.cdef(f'extern "Python" {declaration};')
builder.set_source(
    "onnxruntime_ep_opencl.plugin._shim",
    """
    static uintptr_t create_factories(uintptr_t api_base, uintptr_t *factories, size_t *count);

    CFFI_DLLEXPORT void *CreateEpFactories(const char *name, const void *api_base, const void *logger,
                                           void **factories, size_t capacity, size_t *count) {
        *count = 0;
        return (void *)create_factories((uintptr_t)api_base, (uintptr_t *)factories, count);
    }

    /* The factory lives as long as the process, and Python may be gone when ONNX Runtime calls this. */
    CFFI_DLLEXPORT void *ReleaseEpFactory(void *factory) { return NULL; }

    /* Makes the calls that device/driver.py has prepared, up to the first that fails, and counts the others. Python's
       lock is released once for them all. The caller cleans up in C's conventions, so spare arguments do no harm. */
    typedef uintptr_t word;
    struct function { word (*address)(word, word, word, word, word, word, word, word, word); word status_mask; };
    struct call { const struct function *function; word arguments[9]; };

    CFFI_DLLEXPORT size_t issue_calls(const struct call *calls, size_t count, word *status) {
        for (size_t done = 0; done < count; done++) {
            const struct function *function = calls[done].function;
            const word *a = calls[done].arguments;
            *status = function->address(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]) & function->status_mask;
            if (*status) return done;
        }
        return count;
    }
    """,
    define_macros=[("CFFI_DLLEXPORT", "Py_EXPORTED_SYMBOL")],
    py_limited_api=not sysconfig.get_config_var("Py_GIL_DISABLED"),
)
