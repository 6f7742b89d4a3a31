{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
{% include "backends/nvidia/stage_row.cl" %}

// A group packs one row of activations.
KERNEL {
    STAGED_ROW;
    EXCHANGE(1);
    const int row = get_group_id(0);
    stage_row(ARGS, min(row, {{ size(M) }} - 1), staged, warp_squares, exchange);
    _Pragma("unroll 4") for (int vector = get_local_id(0); vector < {{ row_quads // 2 }}; vector += {{ group_size }})
        ((global uint4 *){{ buffer(target, true) }})[offset(ARGS, row, vector)] = staged[vector];
}
{% endblock %}
