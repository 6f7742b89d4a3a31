// A work-group takes one row. It finds the next candidate that is still flagged, and clears those that clash with it.
KERNEL {
    local int next;
    const int row = get_group_id(0), item = get_local_id(0), length = {{ size(length) }};
    global uchar *flags = {{ buffer(kept, true) }} + row * length;
    for (int rank = item; rank < length; rank += {{ group_size }}) flags[rank] = is_candidate(ARGS, row, rank);
    int undecided = 0;
    for (int count = 0; count < most_kept(ARGS) && undecided < length; count++) {
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        if (item == 0) next = length;
        barrier(CLK_LOCAL_MEM_FENCE);
        int first = undecided + item;
        while (first < length && !flags[first]) first += {{ group_size }};
        if (first < length) atomic_min(&next, first);
        barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
        const int rank = next;
        undecided = rank + 1;
        for (int other = undecided + item; other < length; other += {{ group_size }})
            if (flags[other] && clash(ARGS, row, rank, other)) flags[other] = 0;
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    for (int rank = undecided + item; rank < length; rank += {{ group_size }}) flags[rank] = 0;
}
