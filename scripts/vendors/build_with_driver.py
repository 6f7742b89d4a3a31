"""Builds each file that it is given on the only OpenCL driver. It runs inside a tree, on the standard library alone."""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_ulong, c_void_p
from pathlib import Path

_ANY_DEVICE, _BUILD_LOG = 0xFFFFFFFF, 0x1183


def main() -> None:
    cl, libc = ctypes.CDLL("libOpenCL.so.1"), ctypes.CDLL(None)
    cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
    platform, device = c_void_p(), c_void_p()
    cl.clGetPlatformIDs(1, byref(platform), None)
    if cl.clGetDeviceIDs(platform, c_ulong(_ANY_DEVICE), 1, byref(device), None):
        sys.exit("the driver lists no device")
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, None))
    for path in map(Path, sys.argv[1:]):
        with path.with_suffix(".log").open("wb", buffering=0) as log:
            for descriptor in (1, 2):  # where the driver prints its statistics
                os.dup2(log.fileno(), descriptor)
            program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(c_char_p(path.read_bytes())), None, None))
            status = c_int(cl.clBuildProgram(program, 0, None, path.with_suffix(".flags").read_bytes(), None, None))
            if not status.value:
                cl.clCreateKernel(program, b"run", byref(status))
            libc.fflush(None)
            if status.value:
                text = ctypes.create_string_buffer(1 << 16)
                cl.clGetProgramBuildInfo(program, device, _BUILD_LOG, c_size_t(len(text)), text, None)
                log.write(b"error: " + text.value)
    os._exit(0)


if __name__ == "__main__":
    main()
