"""Instructions beyond OpenCL C 1.2, as data: how each is spelled, and which devices have it."""

import re
from typing import Literal, NamedTuple

from onnxruntime_ep_opencl.kernels_cl.target.device_info import DeviceInfo

type Operation = Literal["broadcast", "shuffle", "reduce"]


class SubGroups(NamedTuple):
    size: int = 1
    operations: frozenset[Operation] = frozenset()
    preamble: str = ""
    """What a source needs in order to use them."""
    attribute: str = ""
    """What gives a kernel sub-groups of this size, where the compiler has a choice."""
    widest: int = 0
    """Without the attribute, the compiler may choose any size up to this. 0 if it has no choice."""

    @property
    def reducing_width(self) -> int:
        """A multiple of the size that a kernel's sub-groups will have, if they can reduce; otherwise 0."""
        return max(self.size, self.widest) if "reduce" in self.operations else 0

    def without(self, operation: Operation) -> "SubGroups":
        return self._replace(operations=self.operations - {operation})

    def width_of(self, operation: str) -> int:
        """How many work-items the operation reaches: 1 if there is no such operation."""
        return self.size if operation in self.operations else 1


class IntegerDot(NamedTuple):
    code: str
    """C for the int `c` plus the dot product of the four signed bytes in each of the uints `a` and `b`."""
    preamble: str = ""


class Fragment(NamedTuple):
    """A sub-group's share-out of one matrix: each work-item holds `size` elements, in a value of `type`."""

    type: str
    size: int
    line: str
    """C for the row of the left operand or of the result, or the column of the right one, from `lane` and `e`."""
    place: str
    """The same for an operand's k, or for the result's column."""
    run: int = 1
    """So many of an operand's elements, from any multiple of this, are neighbouring k."""


class Fragments(NamedTuple):
    """How to issue a matrix instruction from OpenCL C."""

    lanes: int
    left: Fragment
    right: Fragment
    result: Fragment
    code: str
    """C for `c` plus the product of `a` and `b`."""
    attribute: str = ""
    preamble: str = ""


class MatrixInstruction(NamedTuple):
    """One multiply-add of M by K with K by N values of 16 bits. Wider types take fewer k."""

    name: str
    M: int
    N: int
    K: int
    fragments: Fragments | None = None
    """None for one that a back end spells itself."""


def _intel_size(size: int) -> str:
    return f"__attribute__((intel_reqd_sub_group_size({size})))"


def _dpas(lanes: int, left: Fragment) -> MatrixInstruction:
    right, result = Fragment("int8", 16, "lane", "e", 16), Fragment("float8", 8, "e", "lane")
    code = "intel_sub_group_f16_f16_matrix_mad_k16(a, b, c)"
    return MatrixInstruction(
        f"dpas{lanes}", 8, lanes, 16, Fragments(lanes, left, right, result, code, _intel_size(lanes))
    )


def _amd(name: str, lanes: int, operand: Fragment, result: Fragment, code: str) -> MatrixInstruction:
    return MatrixInstruction(name, 16, 16, 16, Fragments(lanes, operand, operand, result, f"__builtin_amdgcn_{code}"))


DPAS8 = _dpas(8, Fragment("int8", 16, "e / 2", "2 * lane + e % 2", 2))
DPAS16 = _dpas(16, Fragment("short8", 8, "e", "lane"))
WMMA_RDNA3 = _amd(
    "wmma-rdna3",
    32,
    Fragment("half16", 16, "lane % 16", "e", 16),
    Fragment("float8", 8, "2 * e + lane / 16", "lane % 16"),
    "wmma_f32_16x16x16_f16_w32(a, b, c)",
)
WMMA_RDNA4 = _amd(
    "wmma-rdna4",
    32,
    Fragment("half8", 8, "lane % 16", "lane / 16 * 8 + e", 8),  # any order of k will do, if both operands share it
    Fragment("float8", 8, "lane / 16 * 8 + e", "lane % 16"),
    "wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)",
)
MFMA = _amd(
    "mfma",
    64,
    Fragment("half4", 4, "lane % 16", "lane / 16 * 4 + e", 4),
    Fragment("float4", 4, "lane / 16 * 4 + e", "lane % 16"),
    "mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)",
)

# AMD's own driver names a device after its instruction set.
_AMD_MATRIX = {r"gfx11": WMMA_RDNA3, r"gfx120": WMMA_RDNA4, r"gfx9(08|0a|4|5)": MFMA}
_AMD_DOTS = {
    r"gfx1(1|20)": IntegerDot("__builtin_amdgcn_sudot4(true, a, true, b, c, false)"),
    r"gfx(9(06|08|0a|4|5)|101[12]|103)": IntegerDot("__builtin_amdgcn_sdot4(a, b, c, false)"),
}
_DOTS = {
    "cl_khr_integer_dot_product": IntegerDot("c + dot_4x8packed_ss_int(a, b)", "// Build with -cl-std=CL3.0"),
    "cl_arm_integer_dot_product_int8": IntegerDot(
        "c + arm_dot(as_char4(a), as_char4(b))", "#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable"
    ),
}


def sub_groups_of(info: DeviceInfo) -> SubGroups:
    """Only where their size is certain. The narrowest leave each work-item the most registers."""
    size, standard = min(info.sub_group_sizes, default=0), frozenset[Operation]({"broadcast", "reduce"})
    if size >= 8 and {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= info.extensions:
        return SubGroups(size, standard, attribute=_intel_size(size), widest=max(info.sub_group_sizes))
    if size >= 8 and len(info.sub_group_sizes) == 1:
        if info.version >= (3, 0) and info.extensions & {"cl_khr_subgroups", "cl_khr_subgroup_shuffle"}:
            return SubGroups(size, standard, "// Build with -cl-std=CL3.0")
        if "cl_khr_subgroups" in info.extensions:
            enable = "#pragma OPENCL EXTENSION cl_khr_subgroups : enable"
            return SubGroups(size, standard, f"// Build with -cl-std=CL2.0\n{enable}")
    return SubGroups()


def integer_dot_of(info: DeviceInfo) -> IntegerDot | None:
    found = [dot for pattern, dot in _AMD_DOTS.items() if re.match(pattern, info.name)]
    return next(iter(found + [dot for name, dot in _DOTS.items() if name in info.extensions]), None)


def matrix_instructions_of(info: DeviceInfo) -> tuple[MatrixInstruction, ...]:
    found = [instruction for pattern, instruction in _AMD_MATRIX.items() if re.match(pattern, info.name)]
    if "cl_intel_subgroup_matrix_multiply_accumulate" in info.extensions:
        found += [DPAS8, DPAS16]
    lanes = min(info.sub_group_sizes, default=0)
    return tuple(each for each in found if each.fragments and each.fragments.lanes == lanes)
