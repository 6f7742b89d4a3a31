{% include "generic/sort_entry.cl" %}

// Merges every {{ ways }} runs. A work-item finds the new rank of one entry by a binary search in each of the others.
KERNEL {
    const int runs = {{ runs }}, room = {{ room }}, items = {{ items }}, kept = {{ size(sort.kept) }};
    const int row = get_global_id(0) / items, number = get_global_id(0) % items;
    if (row >= {{ size(sort.rows) }}) return;
    global const Entry *entries = (global const Entry *){{ buffer(source.entries) }} + row * {{ size(stride) }};
    global const int *counts = {{ buffer(source.counts) }} + row * runs;
    const int own = number / room, merged = own / {{ ways }}, first = merged * {{ ways }}, end = min(first + {{ ways }}, runs);
    int rank = number % room;
    if (number == first * room) {
        int count = 0;
        for (int run = first; run < end; run++) count = min(count + counts[run], kept);
        if (runs <= {{ ways }}) store_count(ARGS, row, count);
        else {{ buffer(target.counts, true) }}[row * ((runs + {{ ways - 1 }}) / {{ ways }}) + merged] = count;
    }
    if (rank >= counts[own]) return;
    const Entry entry = entries[number];
    for (int run = first; run < end; run++) {
        int ahead = 0, limit = run == own ? 0 : min(counts[run], kept - rank);
        while (ahead < limit) {
            const int middle = (ahead + limit) / 2;
            if (precedes(entries[run * room + middle], entry)) ahead = middle + 1;
            else limit = middle;
        }
        rank += ahead;
    }
    if (rank >= kept) return;
    if (runs <= {{ ways }}) store(ARGS, row, rank, place_of(entry));
    else ((global Entry *){{ buffer(target.entries, true) }})[row * {{ size(stride) }} + merged * (int){{ next_room }} + rank] = entry;
}
