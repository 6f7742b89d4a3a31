"""Flash attention for CPU devices."""

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import vector_width
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.specs.attention import (
    Attention,
    define_rows,
    define_score,
    define_store,
    define_visible,
)
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_CPU_BLOCK_ROWS = 192


def attention_on_cpu(attention: Attention, profile: Profile) -> Kernel:
    builder, lanes = KernelBuilder(profile), profile.lanes
    depth, columns = attention.head_dim, attention.value_dim
    depth_width, width = vector_width(depth, profile), vector_width(columns, profile)
    define_rows(builder, "query", attention.query, (attention.batch, attention.queries, depth), depth, depth_width)
    define_rows(builder, "key", attention.key, (attention.batch, attention.keys, depth), depth, 1)
    define_rows(builder, "value", attention.value, (attention.batch, attention.keys, columns), columns, width)
    define_score(builder, "score", attention, 1)
    if has_whole_vectors := not ix.always_below(attention.keys, lanes):
        define_score(builder, "scores", attention, lanes)
    define_visible(builder, attention)
    define_store(builder, attention, width)
    builder.define("exp", f"float{lanes}", lanes)
    key_vectors = 2 if lanes == 8 else 4  # AVX2 has half the registers
    blocks = ix.ceil_div(attention.queries, _CPU_BLOCK_ROWS)
    return builder.build(
        "backends/cpu/attention",
        attention.batch * blocks,
        1,
        name="attention_cpu",
        attention=attention,
        lanes=lanes,
        depth_width=depth_width,
        width=width,
        has_whole_vectors=has_whole_vectors,
        key_vectors=key_vectors,
        column_vectors=min(-(-columns // lanes), key_vectors),
        tile_rows=6,
        block_rows=_CPU_BLOCK_ROWS,
        blocks=blocks,
    )
