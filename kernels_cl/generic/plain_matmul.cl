{% set tile, step = side * each, 2 * side %}
#define EACH(name) UNROLL for (int name = 0; name < {{ each }}; name++)
// A work-group takes a square tile, through local memory. A work-item keeps {{ each }} by {{ each }} of its results.
KERNEL {
    local {{ type }} lefts[{{ step }}][{{ tile + 1 }}], rights[{{ step }}][{{ tile }}];
    const int M = {{ size(M) }}, N = {{ size(N) }}, K = {{ size(K) }};
    const int across = (N + {{ tile - 1 }}) / {{ tile }}, down = (M + {{ tile - 1 }}) / {{ tile }}, group = get_group_id(0);
    const int batch = group / across / down, top = group / across % down * {{ tile }}, first = group % across * {{ tile }};
    const int item = get_local_id(0), x = item % {{ side }}, y = item / {{ side }};
    {{ type }} totals[{{ each }}][{{ each }}];
    EACH(i) EACH(j) totals[i][j] = 0;
    for (int start = 0; start < K; start += {{ step }}) {
        UNROLL for (int at = item; at < {{ step * tile }}; at += {{ group_size }}) {
            lefts[at % {{ step }}][at / {{ step }}] = left(ARGS, batch, min(top + at / {{ step }}, M - 1), min(start + at % {{ step }}, K - 1));
            rights[at / {{ tile }}][at % {{ tile }}] = right(ARGS, batch, min(first + at % {{ tile }}, N - 1), min(start + at / {{ tile }}, K - 1));
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < min(K - start, {{ step }}); k++)
            EACH(i) EACH(j) totals[i][j] += lefts[k][y + i * {{ side }}] * rights[k][x + j * {{ side }}];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    EACH(i) EACH(j) {
        const int row = top + y + i * {{ side }}, column = first + x + j * {{ side }};
        if (row < M && column < N) store(ARGS, batch, row, column, totals[i][j]);
    }
}
