// A team of {{ team }} work-items shares a row. Each reduces its own elements, then the team combines them.
KERNEL {
{% if profile.is_cpu %}
    const int last_row = min((int)(get_group_id(0) + 1) * {{ rows_per_group }}, {{ size(count) }});
    for (int row = get_group_id(0) * {{ rows_per_group }}; row < last_row; row++) {
{% else %}
    const int item = get_local_id(0);
    const int member = {{ "item / %d" % rows_per_group if interleaved else "item %% %d" % team }};
    const int wanted_row = get_group_id(0) * {{ rows_per_group }} + {{ "item %% %d" % rows_per_group if interleaved else "item / %d" % team }};
    const int row = min(wanted_row, {{ size(count) }} - 1);
{% endif %}
{% set stride = rows_per_group if interleaved else 1 %}
{% for stage in stages %}
{% set n = loop.index0 %}
{{ stage.code | indent(4, true) }}
    {{ stage.result_type }} result{{ n }} = partial{{ n }}{{ ".s0" if width > 1 }};
{% for lane in range(1, width) %}
    result{{ n }} = combine{{ n }}(ARGS, result{{ n }}, partial{{ n }}.s{{ "%x" % lane }});
{% endfor %}
{% set shuffled = [team, 32] | min if profile.inline_ptx and stage.type == "float" and not interleaved else 1 %}
{% if shuffled > 1 %}
    UNROLL for (int distance = {{ shuffled // 2 }}; distance > 0; distance /= 2) {
        float other;
        asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(result{{ n }}), "r"(distance));
        result{{ n }} = combine{{ n }}(ARGS, result{{ n }}, other);
    }
{% endif %}
{% if team > shuffled %}
    local {{ stage.type }} shared{{ n }}[{{ group_size }}];
    shared{{ n }}[item] = result{{ n }};
    barrier(CLK_LOCAL_MEM_FENCE);
{% set gathered = [team // shuffled, 16] | min %}
{% if team > gathered * shuffled %}
    if (member < {{ gathered }}) {
        for (int other = {{ gathered }}; other < {{ team }}; other += {{ gathered }})
            result{{ n }} = combine{{ n }}(ARGS, result{{ n }}, shared{{ n }}[item + other * {{ stride }}]);
        shared{{ n }}[item] = result{{ n }};
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
    result{{ n }} = shared{{ n }}[item - member * {{ stride }}];
    for (int other = 1; other < {{ gathered }}; other++)
        result{{ n }} = combine{{ n }}(ARGS, result{{ n }}, shared{{ n }}[item + (other * {{ shuffled }} - member) * {{ stride }}]);
{% endif %}
{% endfor %}
{% if not profile.is_cpu %}
    if (wanted_row == row) {
{% endif %}
{{ stores | indent(8, true) }}
    }
}
