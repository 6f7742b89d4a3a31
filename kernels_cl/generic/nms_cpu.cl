{% include "generic/sort_heap.cl" %}

// A work-item takes the candidates of one row from a heap, where they lie inverted so that the best is on top.
KERNEL {
    const int row = get_group_id(0), length = {{ size(sort.length) }}, most = {{ size(most) }};
    global Entry *heap = (global Entry *){{ buffer(heaps, true) }} + row * length;
    global int *chosen = {{ buffer(chosen, true) }} + row * most;
    int count = 0, kept = 0;
    for (int place = 0; place < length; place++)
        if ({{ "is_candidate(ARGS, row, place)" if sort.is_candidate else "true" }}) heap[count++] = ~entry_at(ARGS, row, place);
    heapify(heap, count);
    while (count > 0 && kept < most) {
        const int place = place_of(~pop(heap, count--));
        int passed = 0;
        while (passed < kept && !clash(ARGS, row, chosen[passed], place)) passed++;
        if (passed == kept) chosen[kept++] = place;
    }
    while (kept < most) chosen[kept++] = -1;
}
