#define EACH(name) UNROLL for (int name = 0; name < 6; name++)
// A work-item takes {{ width }} columns of a block of rows. It packs a panel of them, and passes it 6 rows at a time.
KERNEL {
    const int M = {{ size(M) }}, N = {{ size(N) }}, K = {{ size(K) }};
    const int across = (N + {{ width - 1 }}) / {{ width }}, down = (M + {{ rows - 1 }}) / {{ rows }}, group = get_group_id(0);
    const int batch = group / across / down, top = group / across % down * {{ rows }}, first = group % across * {{ width }};
    const int rows = min(M - top, {{ rows }}), columns = min(N - first, {{ width }});
    {{ type }} panel[{{ depth * width }}] __attribute__((aligned(128))), results[{{ rows * width }}] __attribute__((aligned(128)));
    for (int start = 0; start < max(K, 1); start += {{ depth }}) {
        const int depth = min(K - start, {{ depth }});
        for (int k = 0; k < depth; k++) {
            if (columns == {{ width }})
                UNROLL for (int at = 0; at < {{ width }}; at++) panel[k * {{ width }} + at] = right(ARGS, batch, first + at, start + k);
            else
                NO_UNROLL for (int at = 0; at < {{ width }}; at++) panel[k * {{ width }} + at] = right(ARGS, batch, min(first + at, N - 1), start + k);
        }
        for (int row = 0; row < rows; row += 6) {
            {{ type }}{{ width }} totals[6];
            EACH(i) totals[i] = start ? vload{{ width }}(row + i, results) : ({{ type }}{{ width }})(0);
            for (int k = 0; k < depth; k++) {
                const {{ type }}{{ width }} packed = vload{{ width }}(k, panel);
                EACH(i) totals[i] += ({{ type }})left(ARGS, batch, min(top + row + i, M - 1), start + k) * packed;
            }
            EACH(i) vstore{{ width }}(totals[i], row + i, results);
        }
    }
    for (int row = 0; row < rows; row++)
        for (int at = 0; at < columns; at++) store(ARGS, batch, top + row, first + at, results[row * {{ width }} + at]);
}
