{# A pipeline through which all warps of a group read the same consecutive blocks of `quads` vectors. Needs async_copy.cl. #}
{% macro bulk_pipeline(stages, quads) %}
{% set lag = 2 if stages > 3 else 1 %}
#define PIPELINE local float4 stages[{{ stages * quads }}] __attribute__((aligned(128))); local ulong mbarriers[{{ 2 * stages }}]
#define STATE(block) ((PipelineState){(uint)(block) % {{ stages }}, (uint)(block) / {{ stages }} & 1})
#define FILL(block) copy_block(stages + STATE(block).slot * {{ quads }}, source + (block) * {{ quads }}, {{ quads }}, mbarriers + STATE(block).slot)

// The first {{ stages }} mbarriers say that a stage is full, and the others that every warp has read it.
INLINE void start_pipeline(local float4 *stages, local ulong *mbarriers, global const float4 *source, int count) {
    if (get_local_id(0) < {{ 2 * stages }}) {
        init_mbarrier(mbarriers + get_local_id(0), get_local_id(0) < {{ stages }} ? 1 : {{ group_size // 32 }});
        PUBLISH_MBARRIERS;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) < 32) NO_UNROLL for (int block = 0; block < min(count, {{ stages }}); block++) FILL(block);
}

// Waits for a block. The first warp also refills the stage of {{ lag }} blocks ago, which the others have probably left.
INLINE local const float4 *acquire(local float4 *stages, local ulong *mbarriers, global const float4 *source, int count, int block) {
    const int next = block + {{ stages - lag }};
    if ({{ "get_local_id(0) < 32 && " if profile.inline_ptx }}block >= {{ lag }} && next < count) {
        await(mbarriers + {{ stages }}, STATE(block - {{ lag }}));
        if (get_local_id(0) < 32) FILL(next);
    }
    await(mbarriers, STATE(block));
    return stages + STATE(block).slot * {{ quads }};
}

INLINE void release(local ulong *mbarriers, int block) { arrive(mbarriers + {{ stages }} + STATE(block).slot); }
{% endmacro %}
