{% extends "backends/nvidia/stage.cl" %}
{% block stage %}
{% include "backends/nvidia/stage_row.cl" %}
typedef struct { StagedRow row; } Locals;

// A group packs one row of activations.
STAGE {
    stage_row(ARGS, min((int)group, {{ size(M) }} - 1), &locals->row, exchange, progress);
    _Pragma("unroll 4") for (int vector = get_local_id(0); vector < {{ row_quads // 2 }}; vector += {{ group_size }})
        ((global uint4 *){{ buffer(target, true) }})[offset(ARGS, group, vector)] = locals->row.halves[vector];
}
{% endblock %}
