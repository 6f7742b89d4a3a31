"""GPU instructions in plain OpenCL C, written from their specifications and not from the provider's tables.

Work-items exchange values through local memory, which takes a whole work-group in step.
"""

from dataclasses import replace

from onnxruntime_ep_opencl.kernels_cl.target.instructions import IntegerDot, SubGroups

INTEGER_DOT = IntegerDot(" + ".join(["c", *(f"as_char4(a).s{n} * as_char4(b).s{n}" for n in range(4))]))


def _with_exchange(declaration):
    """The kernel's first call for its group's number also declares the memory."""
    return f"#define get_group_id(n) get_group_id(n); {declaration}\n"


def sub_groups(size):
    """A vote is the whole work-group's, so that all its sub-groups reach the same barriers."""
    code = f"""
    INLINE uint passed(local uint *words, uint own, int lane) {{
        barrier(CLK_LOCAL_MEM_FENCE);
        words[get_local_id(0)] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        return words[get_local_id(0) / {size} * {size} + lane];
    }}
    INLINE float greatest(local uint *words, float own) {{
        passed(words, as_uint(own), 0);
        for (int item = 0; item < get_local_size(0); item++) own = fmax(own, as_float(words[item]));
        return own;
    }}
    #define get_sub_group_id() (get_local_id(0) / {size})
    #define get_sub_group_local_id() (get_local_id(0) % {size})
    #define sub_group_broadcast(own, lane) passed(exchanged, own, lane)
    #define sub_group_reduce_max(own) greatest(exchanged, own)
    #define sub_group_any(own) (greatest(exchanged, own) > 0)
    """
    return SubGroups(size, frozenset({"broadcast"}), code + _with_exchange("local uint exchanged[256]"))


# Element `e` of this lane's result is the sum over k of left(row, k) * right(k, column). A(lane, n) and B(lane, n)
# are the nth 16 bits that a lane passed. Each entry is (row, column, left, right).
_SPECIFICATIONS = {
    # cl_intel_subgroup_matrix_multiply_accumulate: component i of `a` is row i, with its k spread over the lanes.
    "dpas8": ("e", "lane", "A(k / 2, 2 * row + k % 2)", "B(column, k)"),
    "dpas16": ("e", "lane", "A(k, row)", "B(column, k)"),
    # RDNA 3: each half of the wave holds all of both operands, and computes the even or the odd rows from its own.
    "wmma-rdna3": ("2 * e + (lane >> 4)", "lane & 15", "A((lane & 16) + row, k)", "B((lane & 16) + column, k)"),
    # RDNA 4: the lower half of the wave holds k 0-3 and 8-11, and rows 0-7 of the result.
    "wmma-rdna4": (
        "e + (lane >> 4 << 3)",
        "lane & 15",
        "A(row + 16 * (k >> 2 & 1), (k >> 3) * 4 + (k & 3))",
        "B(column + 16 * (k >> 2 & 1), (k >> 3) * 4 + (k & 3))",
    ),
    # CDNA: each quarter of the wave holds four k, and four rows of the result.
    "mfma": ("e + (lane >> 4 << 2)", "lane & 15", "A(row + 16 * (k >> 2), k & 3)", "B(column + 16 * (k >> 2), k & 3)"),
}


def matrix_instruction(instruction):
    fragments = instruction.fragments
    row, column, left, right = _SPECIFICATIONS[instruction.name]
    a, b, c = fragments.left.type, fragments.right.type, fragments.result.type
    code = f"""
    #define A(from, n) vload_half(n, (local half *)(lefts + item - lane + (from)))
    #define B(from, n) vload_half(n, (local half *)(rights + item - lane + (from)))
    INLINE {c} emulated(local {a} *lefts, local {b} *rights, {a} a, {b} b, {c} c) {{
        const int item = get_local_id(0), lane = item % {fragments.lanes};
        barrier(CLK_LOCAL_MEM_FENCE);
        lefts[item] = a, rights[item] = b;
        barrier(CLK_LOCAL_MEM_FENCE);
        NO_UNROLL for (int e = 0; e < vec_step(c); e++) NO_UNROLL for (int k = 0; k < 16; k++) {{
            const int row = {row}, column = {column};
            ((float *)&c)[e] += {left} * {right};
        }}
        return c;
    }}
    """
    preamble = code + _with_exchange(f"local {a} lefts[256]; local {b} rights[256]")
    spelled = fragments._replace(code="emulated(lefts, rights, a, b, c)", attribute="", preamble=preamble)
    return instruction._replace(fragments=spelled)


def flushing_halves(kernel):
    """The kernel as on a device that makes zeros of subnormal halves, among the operands and the sums of a run."""
    code = """
    #pragma OPENCL EXTENSION cl_khr_fp16 : enable
    static inline half4 flushed(half4 x) { return fabs(x) < (half)0x1p-14f ? (half4)0 : x; }
    static inline __attribute__((overloadable)) float4 widened(half4 x) { return convert_float4(flushed(x)); }
    static inline __attribute__((overloadable)) float4 widened(float4 x) { return x; }
    #define narrowed(x) flushed(convert_half4(x))
    """
    body = kernel.code.replace("convert_half4(", "narrowed(").replace("convert_float4(acc", "widened(acc")
    return replace(kernel, code=code + body)
