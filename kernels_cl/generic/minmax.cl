// Each group finds the range of its share and adds it to a tally. The group that arrives last reads and clears that.
// The tally holds two magnitudes, which as integers keep their order.
{% set floats = "float" ~ (width if width > 1 else "") %}
KERNEL {
    const int item = get_local_id(0), first = get_group_id(0) * {{ size(share) }};
    const int last = min(first + {{ size(share) }}, {{ size(vectors) }});
    {{ floats }} low = 0, high = 0;
    for (int vector = first + item; vector < last; vector += {{ group_size }}) {
        const {{ floats }} value = element(ARGS, vector);
        low = value < low ? value : low;
        high = value > high ? value : high;
    }
    float2 reach = 0;
{% for lane in range(width) %}
{% set part = ".s%x" % lane if width > 1 else "" %}
    reach = max(reach, fabs((float2)(low{{ part }}, high{{ part }})));
{% endfor %}
{% if group_size > 1 %}
    local float2 shared[{{ group_size }}];
    shared[item] = reach;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < 16) {
        for (int other = item + 16; other < {{ group_size }}; other += 16) reach = max(reach, shared[other]);
        shared[item] = reach;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item != 0) return;
    for (int other = 1; other < {{ [group_size, 16] | min }}; other++) reach = max(reach, shared[other]);
{% endif %}
    volatile global int *tally = {{ buffer(tally, true) }};
    // The count depends on what the two updates return, so it cannot overtake them. Neither is ever negative.
    const int earlier = atomic_max(tally, as_int(reach.x)) | atomic_max(tally + 1, as_int(reach.y));
    mem_fence(CLK_GLOBAL_MEM_FENCE);
    if (atomic_add(tally + 2, earlier >= 0) == {{ all_groups }} - 1) {
        finish(ARGS, -as_float(atomic_xchg(tally, 0)), as_float(atomic_xchg(tally + 1, 0)));
        atomic_xchg(tally + 2, 0);
    }
}
