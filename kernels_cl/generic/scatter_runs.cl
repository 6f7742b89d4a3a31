// The updates are sorted by index. The work-item at the start of each run applies all of it, in order.
KERNEL {
    const int turns = {{ "END_STEP" if resumes else size(turns) }}, line = get_global_id(0) % {{ size(lines) }};
    int rank = {{ "FIRST_STEP + " if resumes }}get_global_id(0) / {{ size(lines) }};
    if (rank >= turns) return;
    const int index = index_at(ARGS, rank, line), first = turn_at(ARGS, rank, line);
    if (rank > {{ "FIRST_STEP" if resumes else 0 }} && index_at(ARGS, rank - 1, line) == index) return;
    int end = rank + 1;
    for (int limit = turns; end < limit;) {
        const int probe = min(2 * end - rank - 1, end + (limit - end) / 2);
        if (index_at(ARGS, probe, line) == index) end = probe + 1;
        else limit = probe;
    }
    {{ type }} total = before(ARGS, first, line);
    _Pragma("unroll 4") for (; rank < end; rank++) total = combine(ARGS, turn_at(ARGS, rank, line), line, total);
    store(ARGS, first, line, total);
}
