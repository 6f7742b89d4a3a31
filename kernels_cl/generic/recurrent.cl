// A work-group runs one sequence. In each phase of a step, its work-items share the product of the state and the
// weights, and then the units. The state stays in local memory if it fits.
{% set units = recurrence.units %}
{% set fence = "CLK_GLOBAL_MEM_FENCE" if scratch else "CLK_LOCAL_MEM_FENCE" %}
#define EACH(name, count) for (int name = get_local_id(0); name < (count); name += {{ group_size }})
#define STATE(number) memory[(number) * {{ units }} + unit]
{% if resumes %}
#define CARRIED(number) {{ buffer(carried, true) }}[(sequence * {{ states }} + (number)) * {{ units }} + unit]
{% endif %}
#define SUMS (memory + {{ states * units }})
#define WHOLE_STATE {% for number in range(states) %}STATE({{ number }}){{ ", " if not loop.last }}{% endfor %}

KERNEL {
    const int sequence = get_group_id(0), length = length_of(ARGS, sequence);
{% if scratch %}
    global float *memory = {{ buffer(scratch, true) }} + sequence * {{ floats }};
{% else %}
    local float memory[{{ floats }}] __attribute__((aligned(64)));
{% endif %}
    EACH(unit, {{ units }}) {
{% for number in range(states) %}
        STATE({{ number }}) = {{ "FIRST_STEP ? CARRIED(%d) : " % number if resumes }}initial{{ number }}(ARGS, sequence, unit);
{% endfor %}
    }
    barrier({{ fence }});
    for (int step = {{ "FIRST_STEP" if resumes else 0 }}; step < {{ "min(length, END_STEP)" if resumes else "length" }}; step++) {
{% for phase, sharing in phases %}
{% set turn, is_last = loop.index0, loop.last %}
{% set share = (units + sharing.splits - 1) // sharing.splits %}
        EACH(task, {{ sharing.blocks * sharing.splits }}) {
            const int first = task % {{ sharing.blocks }} * {{ sharing.vectors }}, split = task / {{ sharing.blocks }};
            float{{ sharing.width if sharing.width > 1 }} totals[{{ sharing.vectors }}];
            UNROLL for (int vector = 0; vector < {{ sharing.vectors }}; vector++) totals[vector] = 0;
            _Pragma("unroll {{ 16 // sharing.vectors }}") for (int offset = 0; offset < {{ share }}; offset++) {
                const int k = split * {{ share }} + offset;
{% if units % share or share * sharing.splits > units %}
                if (k >= {{ units }}) break;
{% endif %}
                UNROLL for (int vector = 0; vector < {{ sharing.vectors }}; vector++)
                    totals[vector] += memory[{{ phase.source * units }} + k] * weight{{ turn }}(ARGS, sequence, first + vector, k);
            }
            UNROLL for (int vector = 0; vector < {{ sharing.vectors }}; vector++)
{% if sharing.width > 1 %}
                vstore{{ sharing.width }}(totals[vector], first + vector, SUMS + split * {{ sharing.columns }});
{% else %}
                SUMS[split * {{ sharing.columns }} + first + vector] = totals[vector];
{% endif %}
        }
        barrier({{ fence }});
        EACH(unit, {{ units }}) {
            float sums[{{ phase.gates }}];
            UNROLL for (int gate = 0; gate < {{ phase.gates }}; gate++) {
                sums[gate] = 0;
                for (int split = 0; split < {{ sharing.splits }}; split++)
                    sums[gate] += SUMS[split * {{ sharing.columns }} + gate * {{ units }} + unit];
            }
{% for number in range(states) %}
            const float next{{ number }} = update{{ turn }}_{{ number }}(ARGS, sequence, step, unit, {% for gate in range(phase.gates) %}sums[{{ gate }}], {% endfor %}WHOLE_STATE);
{% endfor %}
{% for number in range(states) %}
            STATE({{ number }}) = next{{ number }};
{% endfor %}
{% if is_last %}
            store_step(ARGS, sequence, step, unit, next0);
{% endif %}
        }
        barrier({{ fence }});
{% endfor %}
    }
    EACH(unit, {{ units }}) {
        for (int step = {{ "max(length, FIRST_STEP)" if resumes else "length" }}; step < {{ "END_STEP" if resumes else size(recurrence.steps) }}; step++) store_step(ARGS, sequence, step, unit, 0);
{% if resumes %}
        if (!IS_LAST_LEG) {
            UNROLL for (int number = 0; number < {{ states }}; number++) CARRIED(number) = STATE(number);
            continue;
        }
{% endif %}
        store_final(ARGS, sequence, unit, WHOLE_STATE);
    }
}
