"""Attention for a few queries: a work-group takes one, and its work-items share the keys."""

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention, define_rows, define_score, define_store
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_MOST_LOCAL_BYTES = 40 * 1024


def attention_by_row(attention: Attention, profile: Profile, enabled: Index) -> Kernel:
    builder = KernelBuilder(profile)
    depth, columns = attention.head_dim, attention.value_dim
    width = 4 if depth % 4 == columns % 4 == 0 else 1
    define_rows(builder, "query", attention.query, (attention.batch, attention.queries, depth), depth, width)
    define_rows(builder, "key", attention.key, (attention.batch, attention.keys, depth), depth, width)
    define_rows(builder, "value", attention.value, (attention.batch, attention.keys, columns), columns, width)
    define_score(builder, "score", attention, 1)
    define_store(builder, attention, width)
    groups = attention.batch * attention.queries * enabled
    return builder.build(
        "dispatch/attention_row_shared" if profile.is_short_of_registers else "dispatch/attention_row",
        groups,
        min(profile.group_size, 128),
        name="attention_row",
        in_parts=parts_of(groups, access_cycles(attention.keys * (depth + columns)), profile),
        attention=attention,
        width=width,
        passed=builder.scalar,  # not every compiler heeds NO_UNROLL, but none unrolls a count that it cannot see
        local_floats=min(profile.local_bytes, _MOST_LOCAL_BYTES) // 4,
    )
