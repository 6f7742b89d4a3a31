"""A process that builds OpenCL programs. It is run by path, so that it imports nothing but pyopencl.

Standard input brings pickles: the device, then sources (`str`) to build and binaries (`bytes`) to load, with their
flags. Each is answered with the binary (`bytes`) or the compiler's refusal (`str`). Any other error, such as a lack of
memory, ends the process.
"""

import os
import pickle
import signal
import sys
from typing import BinaryIO

import pyopencl as cl


def _serve(requests: BinaryIO, replies: BinaryIO) -> None:
    (platform_place, place), name = pickle.load(requests)
    device = cl.get_platforms()[platform_place].get_devices()[place]
    if device.name != name:
        sys.exit(f"expected the device {name}, but found {device.name}: the OpenCL drivers have changed")
    context = cl.Context([device])
    while True:
        request, flags = pickle.load(requests)
        reply: bytes | str
        try:
            if isinstance(request, str):
                reply = bytes(cl.Program(context, request).build(flags).binaries[0])
            else:
                cl.Kernel(cl.Program(context, [device], [request]).build(flags), "run")
                reply = b""
        except cl.Error as error:
            if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
                raise
            reply = str(error)
        pickle.dump(reply, replies)
        replies.flush()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if hasattr(os, "nice"):
        os.nice(5)  # the program's warm runs come first
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # drivers print
    try:
        _serve(sys.stdin.buffer, replies)
    except (EOFError, BrokenPipeError):
        os._exit(0)


if __name__ == "__main__":
    main()
