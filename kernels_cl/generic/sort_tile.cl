{% include "generic/sort_entry.cl" %}

// A work-group sorts the candidates in one tile of a row with a bitonic network. Its first `kept` are a run.
KERNEL {
    local Entry tile[{{ span }}];
    local int found;
    const int item = get_local_id(0), row = get_group_id(0) / {{ size(runs) }}, run = get_group_id(0) % {{ size(runs) }};
    const int first = run * {{ span }}, length = min({{ size(sort.length) }} - first, {{ span }});
{% if sort.is_candidate %}
    if (item == 0) found = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int at = item; at < length; at += {{ group_size }})
        if (is_candidate(ARGS, row, first + at)) tile[atomic_inc(&found)] = entry_at(ARGS, row, first + at);
    barrier(CLK_LOCAL_MEM_FENCE);
    const int count = found;
{% else %}
    for (int at = item; at < length; at += {{ group_size }}) tile[at] = entry_at(ARGS, row, first + at);
    barrier(CLK_LOCAL_MEM_FENCE);
    const int count = length;
{% endif %}
    // Every comparison points the same way, so those with a missing entry can be left out.
    for (int sorted = 1; sorted < count; sorted *= 2)
        for (int distance = sorted; distance > 0; distance /= 2) {
            for (int pair = item; pair < count; pair += {{ group_size }}) {
                const int low = pair + (pair & -distance), high = low ^ (distance == sorted ? 2 * sorted - 1 : distance);
                if (low >= count) break;
                if (high >= count) continue;
                const Entry a = tile[low], b = tile[high];
                if (precedes(b, a)) tile[low] = b, tile[high] = a;
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
    const int kept = min(count, {{ size(sort.kept) }});
    if ({{ size(runs) }} == 1) {
        for (int rank = item; rank < kept; rank += {{ group_size }}) store(ARGS, row, rank, place_of(tile[rank]));
        if (item == 0) store_count(ARGS, row, kept);
    }
{% if runs != 1 %}
    else {
        global Entry *entries = (global Entry *){{ buffer(target.entries, true) }} + row * {{ size(stride) }};
        for (int rank = item; rank < kept; rank += {{ group_size }}) entries[run * {{ size(room) }} + rank] = tile[rank];
        if (item == 0) {{ buffer(target.counts, true) }}[get_group_id(0)] = kept;
    }
{% endif %}
}
