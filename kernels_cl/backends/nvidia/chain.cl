{% set total = size(ends[-1]) %}
// Groups are numbered as they start, so each waits only for groups that are running or done.
KERNEL {
    local union { {% for _ in ends %}Locals_{{ loop.index0 }} of{{ loop.index0 }}; {% endfor %}} locals;
    local uint number;
{% if not profile.inline_ptx %}
    local uint2 exchange[{{ group_size * exchanged }}];
{% endif %}
    global uint *const started = (global uint *){{ buffer(counters, true) }}, *const finished = started + {{ counters.size // 2 }};
    if (get_local_id(0) == 0) number = take_number(started, {{ total }});
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint group = number;
{% for end in ends %}
{% set n, start = loop.index0, size(loop.previtem | default(0)) %}
    {{ "else " if n }}{{ "if (group < %s) " % size(end) if not loop.last }}stage_{{ n }}(ARGS, group - {{ start }}, &locals.of{{ n }},
        {{ 0 if profile.inline_ptx else "(local Fragment_%d *)exchange" % n }}, (Progress_{{ n }}){finished, {{ start }}});
{% endfor %}
    count_as_finished(finished, {{ total }});
}
