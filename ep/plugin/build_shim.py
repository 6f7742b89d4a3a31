"""Describes the shared library that ONNX Runtime loads: two exported functions that call straight into Python."""

from cffi import FFI

builder = FFI()
builder.cdef("""
    extern "Python" uintptr_t create_factories(uintptr_t api_base, uintptr_t *factories, size_t *count);
""")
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
    """,
    define_macros=[("CFFI_DLLEXPORT", "Py_EXPORTED_SYMBOL")],
    py_limited_api=True,
)
