// Neighbours in memory belong to different rows, so a work-item runs along a block of rows at once.
KERNEL {
    const int first = get_group_id(0) * {{ block }}, count = min({{ block }}, {{ size(vectors) }} - first);
    {{ type }} totals[{{ block }}];
    for (int row = 0; row < count; row++) totals[row] = start(ARGS, first + row);
    for (int place = 0; place < {{ size(scan.length) }}; place++)
        for (int row = 0; row < count; row++) {
            totals[row] = combine(ARGS, totals[row], term(ARGS, first + row, place));
            store(ARGS, first + row, place, totals[row]);
        }
    for (int row = 0; row < count; row++) store_total(ARGS, first + row, totals[row]);
}
