// One phase of one step. A work-group takes {{ block }} units of a sequence, and its work-items share k.
{% set units, splits = recurrence.units, group_size // block %}
#define STATE(number) before[(number) * {{ units }} + unit]
KERNEL {
    local float sums[{{ phase.gates }}][{{ group_size }}];
    const int item = get_local_id(0), split = item / {{ block }}, step = {{ size(step) }};
    const int sequence = get_group_id(0) / {{ blocks }}, wanted = get_group_id(0) % {{ blocks }} * {{ block }} + item % {{ block }};
    const int unit = min(wanted, {{ units - 1 }}), side = (step * {{ recurrence.phases | length }} + {{ turn }}) & 1;
    global const float *before = {{ buffer(memory, true) }} + (2 * sequence + side) * {{ states * units }};
    global float *after = {{ buffer(memory, true) }} + (2 * sequence + 1 - side) * {{ states * units }};
    float totals[{{ phase.gates }}];
    UNROLL for (int gate = 0; gate < {{ phase.gates }}; gate++) totals[gate] = 0;
    _Pragma("unroll 4") for (int k = split; k < {{ units }}; k += {{ splits }})
        UNROLL for (int gate = 0; gate < {{ phase.gates }}; gate++)
            totals[gate] += before[{{ phase.source * units }} + k] * weight(ARGS, sequence, gate * {{ units }} + unit, k);
    UNROLL for (int gate = 0; gate < {{ phase.gates }}; gate++) sums[gate][item] = totals[gate];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (split > 0 || wanted > unit) return;
    for (int other = 1; other < {{ splits }}; other++)
        UNROLL for (int gate = 0; gate < {{ phase.gates }}; gate++) totals[gate] += sums[gate][item + other * {{ block }}];
    const bool is_running = step < length_of(ARGS, sequence);
{% for number in range(states) %}
    const float next{{ number }} = is_running ? update{{ turn }}_{{ number }}(ARGS, sequence, step, unit{% for gate in range(phase.gates) %}, totals[{{ gate }}]{% endfor %}{% for other in range(states) %}, STATE({{ other }}){% endfor %}) : STATE({{ number }});
{% endfor %}
{% for number in range(states) %}
    after[{{ number * units }} + unit] = next{{ number }};
{% endfor %}
{% if turn == recurrence.phases | length - 1 %}
    store_step(ARGS, sequence, step, unit, is_running ? next0 : 0);
{% endif %}
}
