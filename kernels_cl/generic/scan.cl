{% set carried_total = buffer(carried, true) ~ "[row]" if resumes %}
{% set first_total = "FIRST_STEP ? %s : start(ARGS, row)" % carried_total if resumes else "start(ARGS, row)" %}
{% set finish = "IS_LAST_LEG ? store_total(ARGS, row, total) : (void)(%s = total)" % carried_total if resumes else "store_total(ARGS, row, total)" %}
{% if not is_shared %}
// Each work-item runs along one row.
KERNEL {
    const int row = get_global_id(0);
    if (row >= {{ size(scan.rows) }}) return;
    {{ type }} total = {{ first_total }};
    for (int place = {{ "FIRST_STEP" if resumes else 0 }}; place < {{ "END_STEP" if resumes else size(scan.length) }}; place++) {
        total = combine(ARGS, total, term(ARGS, row, place));
        store(ARGS, row, place, total);
    }
    {{ finish }};
}
{% else %}
// A work-group takes one row, a stretch at a time: it loads the stretch, scans it in local memory, and stores it.
KERNEL {
    local {{ type }} stretch[{{ group_size }}];
    const int row = get_group_id(0), item = get_local_id(0);
    {{ type }} total = {{ first_total }};
    for (int first = {{ "FIRST_STEP * %d" % group_size if resumes else 0 }}; first < {{ "END_STEP * %d" % group_size if resumes else size(scan.length) }}; first += {{ group_size }}) {
        const int count = min({{ size(scan.length) }} - first, {{ group_size }});
        stretch[item] = term(ARGS, row, first + min(item, count - 1));
        barrier(CLK_LOCAL_MEM_FENCE);
{% if in_order %}
        // Floats are combined in sequence, so that they round as on the CPU: a vocoder takes the sine of such sums.
        if (item == 0) {
            {{ type }} running = total;
            _Pragma("unroll 16") for (int place = 0; place < {{ group_size }}; place++)
                stretch[place] = running = combine(ARGS, running, stretch[place]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        const {{ type }} own = stretch[item];
        total = stretch[count - 1];
{% else %}
        for (int distance = 1; distance < {{ group_size }}; distance *= 2) {
            const {{ type }} earlier = stretch[max(item - distance, 0)];
            barrier(CLK_LOCAL_MEM_FENCE);
            if (item >= distance) stretch[item] = combine(ARGS, earlier, stretch[item]);
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        const {{ type }} own = combine(ARGS, total, stretch[item]);
        total = combine(ARGS, total, stretch[count - 1]);
{% endif %}
        if (item < count) store(ARGS, row, first + item, own);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
{% if resumes %}
    barrier(CLK_GLOBAL_MEM_FENCE);
{% endif %}
    if (item == 0) {{ finish }};
}
{% endif %}
