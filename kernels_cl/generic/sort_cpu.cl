{% include "generic/sort_heap.cl" %}

// A work-item keeps the best of a row in a heap. Most blocks of a long row hold nothing better than its top.
KERNEL {
    const int length = {{ size(sort.length) }}, kept = {{ size(sort.kept) }};
    const int first_row = get_group_id(0) * {{ rows_per_group }};
    global Entry *heap = (global Entry *){{ buffer(heaps, true) }} + get_group_id(0) * kept;
    for (int row = first_row; row < min(first_row + {{ rows_per_group }}, {{ size(sort.rows) }}); row++) {
        for (int place = 0; place < kept; place++) heap[place] = entry_at(ARGS, row, place);
        heapify(heap, kept);
        int place = kept;
        while (place < length) {
{% if width %}
            if (place % {{ block }} == 0) {
                const {{ type }} worst = value(ARGS, row, place_of(heap[0]));
                for (; place <= length - {{ block }}; place += {{ block }}) {
                    const int first = place / {{ width }};
                    if (!all({% for vector in range(block // width) %}{{ " & " if vector }}(values(ARGS, row, first + {{ vector }}) {{ "<=" if sort.descending else ">=" }} worst){% endfor %})) break;
                }
            }
{% endif %}
            for (const int end = min(place | {{ block - 1 }}, length - 1); place <= end; place++) {
                const Entry entry = entry_at(ARGS, row, place);
                if (precedes(entry, heap[0])) sift(heap, kept, 0, entry);
            }
        }
        for (int count = kept; count > 0; count--) store(ARGS, row, count - 1, place_of(pop(heap, count)));
    }
}
