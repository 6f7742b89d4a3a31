// A work-group merge-sorts one row, back and forth between two halves of its scratch memory. In each pass, an element
// finds its new place by a binary search in the neighbouring run. Only the first `kept` of a run are carried along.
KERNEL {
    const int row = get_group_id(0), item = get_local_id(0);
    const int length = {{ size(length) }}, kept = {{ size(kept) }};
    global {{ type }} *keys = {{ buffer(keys, true) }} + 2 * row * length;
    global int *places = {{ buffer(places, true) }} + 2 * row * length;
    for (int place = item; place < length; place += {{ group_size }}) {
        keys[place] = key(ARGS, row, place);
        places[place] = place;
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    int from = 0;
    for (int run = 1; run < length; run *= 2) {
        const int to = length - from, live = max(min(run, kept), 1), runs = (length - 1) / run + 1;
        for (int number = item; number < runs * live; number += {{ group_size }}) {
            const int own = number / live, offset = number % live, place = own * run + offset;
            if (place >= length) continue;
            const {{ type }} value = keys[from + place];
            const int other = (own ^ 1) * run;
            int ahead = 0, limit = clamp(length - other, 0, live);
            while (ahead < limit) {
                const int middle = (ahead + limit) / 2;
                const {{ type }} rival = keys[from + other + middle];
                if (own & 1 ? !precedes(ARGS, value, rival) : precedes(ARGS, rival, value)) ahead = middle + 1;
                else limit = middle;
            }
            if (offset + ahead >= kept) continue;
            const int merged = to + (own & ~1) * run + offset + ahead;
            keys[merged] = value;
            places[merged] = places[from + place];
        }
        from = to;
        barrier(CLK_GLOBAL_MEM_FENCE);
    }
    for (int rank = item; rank < kept; rank += {{ group_size }})
        store(ARGS, row, rank, keys[from + rank], places[from + rank]);
}
