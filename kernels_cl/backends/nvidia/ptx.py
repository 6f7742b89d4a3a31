"""Instructions that NVIDIA's OpenCL compiler refuses in source but accepts in a program's binary, which is PTX text.

A kernel writes such an instruction as a comment between two marks. The built binary is then rewritten and loaded.
"""

import re

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import TAKES_ADDRESSES

DEFER_BEGIN, DEFER_END = "/*sm_90a{", "}sm_90a*/"


def finish_binary(binary: bytes, source: str) -> bytes:
    """The binary to load: `binary` itself, unless it or its source holds a mark."""
    if TAKES_ADDRESSES in source:
        binary = re.sub(rb"\.ptr \.global \.align \d+ ", b"", binary)
    if limit := re.search(rb"// at most (\d+) registers", binary):
        binary = binary.replace(b".reqntid", b".maxnreg " + limit[1] + b"\n.reqntid", 1)
    if DEFER_BEGIN.encode() not in binary:
        return binary
    enabled = binary.replace(DEFER_BEGIN.encode(), b"").replace(DEFER_END.encode(), b"")
    return enabled.replace(b".target sm_90", b".target sm_90a", 1)
