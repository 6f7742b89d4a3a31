{# A team of work-items shares a row. Each reduces its own elements, then the team combines them. #}
{% macro scratch(rows) %}
{% for stage in rows.stages if rows.team > (profile.sub_groups.size if stage.built_in else stage.shuffled) %}
    local {{ stage.type }} shared{{ stage.number }}[{{ group_size }}];
{% endfor %}
{% endmacro %}

{# A CPU's wide vectors would otherwise be one long chain. #}
{% macro as_tree(n, first, count) -%}
{{ "partial%d.s%x" % (n, first) if count == 1 else "combine%d(ARGS, %s, %s)" % (n, as_tree(n, first, count // 2), as_tree(n, first + count // 2, count // 2)) }}
{%- endmacro %}

{# Needs `item`, `member` and `row`. Neighbours in a team are `stride` work-items apart. #}
{% macro reduce(rows, stride) %}
{% set team = rows.team %}
{% for stage in rows.stages %}
{% set n, shuffled = stage.number, stage.shuffled %}
{{ stage.code | indent(4, true) }}
{% if profile.is_cpu and rows.width > 1 %}
    {{ stage.result_type }} result{{ n }} = {{ as_tree(n, 0, rows.width) }};
{% else %}
    {{ stage.result_type }} result{{ n }} = partial{{ n }}{{ ".s0" if rows.width > 1 }};
{% for lane in range(1, rows.width) %}
    result{{ n }} = combine{{ n }}(ARGS, result{{ n }}, partial{{ n }}.s{{ "%x" % lane }});
{% endfor %}
{% endif %}
{% if shuffled > 1 %}
    UNROLL for (int distance = {{ shuffled // 2 }}; distance > 0; distance /= 2)
        result{{ n }} = combine{{ n }}(ARGS, result{{ n }}, shuffled_float(result{{ n }}, distance));
{% endif %}
{% if stage.built_in %}
    result{{ n }} = {{ stage.built_in }}(result{{ n }});
{% if team > profile.sub_groups.size %}
    if ({{ team }} > get_max_sub_group_size()) {
        shared{{ n }}[item] = result{{ n }};
        barrier(CLK_LOCAL_MEM_FENCE);
        result{{ n }} = shared{{ n }}[item - member];
        for (uint other = get_max_sub_group_size(); other < {{ team }}; other += get_max_sub_group_size())
            result{{ n }} = combine{{ n }}(ARGS, result{{ n }}, shared{{ n }}[item - member + other]);
    }
{% endif %}
{% elif team > shuffled %}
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
{% endmacro %}
