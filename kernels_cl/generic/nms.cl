// A work-group takes the sorted candidates of one row, 32 at a time. Each gets a mask of the earlier ones among those 32
// that it clashes with. Its own bit says that it is out, whatever becomes of them.
KERNEL {
    local uint masks[{{ group_size }}];
    const int row = get_group_id(0), item = get_local_id(0), own = item % 32, helper = item / 32;
    const int count = {{ buffer(counts) }}[row], most = {{ size(most) }};
    global const int *order = {{ buffer(order) }} + row * {{ size(length) }};
    global int *chosen = {{ buffer(chosen, true) }} + row * most;
{% if resumes %}
    int kept = FIRST_STEP ? {{ buffer(carried, true) }}[row] : 0;
    barrier(CLK_GLOBAL_MEM_FENCE);
{% else %}
    int kept = 0;
{% endif %}
    for (int first = {{ "FIRST_STEP * 32" if resumes else 0 }}; first < {{ "min(count, END_STEP * 32)" if resumes else "count" }} && kept < most; first += 32) {
        const int place = order[min(first + own, count - 1)];
        uint mask = first + own < count ? 0 : 1u << own;
        // A negative number stands for one that was kept before.
        NO_UNROLL for (int other = helper - kept; other < own && !(mask >> own); other += {{ group_size // 32 }})
            if (clash(ARGS, row, other < 0 ? chosen[kept + other] : order[first + other], place))
                mask |= 1u << (other < 0 ? own : other);
        masks[item] = mask;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (helper == 0) {
            for (int other = own + 32; other < {{ group_size }}; other += 32) mask |= masks[other];
            masks[own] = mask;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        uint alive = 0;
        NO_UNROLL for (int other = 0; other < 32; other++)
            if (!(masks[other] & (alive | 1u << other))) alive |= 1u << other;
        const int rank = kept + popcount(alive & ((1u << own) - 1));
        if (helper == 0 && alive >> own & 1 && rank < most) chosen[rank] = place;
        kept += popcount(alive);
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    }
{% if resumes %}
    if (item == 0) {{ buffer(carried, true) }}[row] = kept;
    if (!IS_LAST_LEG) return;
{% endif %}
    for (int rank = kept + item; rank < most; rank += {{ group_size }}) chosen[rank] = -1;
}
