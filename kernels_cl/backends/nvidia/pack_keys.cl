{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
{% include "backends/nvidia/key_blocks.cl" %}
{% set quads = key_quads + value_quads %}

// A group turns one block of keys and values into MMA fragments, once for all the queries.
KERNEL {
    local float4 block[{{ quads }}] __attribute__((aligned(128)));
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4, group = get_group_id(0);
    const int batch = group / {{ size(key_blocks) }} * {{ attention.sharers }};
    FETCHED;
    FETCH(group % {{ size(key_blocks) }} * {{ 16 * key_chunks }})
    STAGE(block)
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 4") for (int quad = get_local_id(0); quad < {{ quads }}; quad += {{ group_size }})
        ((global float4 *){{ buffer(packed, true) }})[group * {{ quads }} + quad] = block[quad];
}
{% endblock %}
