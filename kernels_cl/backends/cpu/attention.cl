{% from "backends/cpu/fold_lanes.cl" import fold_lanes %}
{% from "specs/online_softmax.cl" import online_softmax with context %}
{% set floats, block_keys = "float%d" % lanes, key_vectors * lanes %}
{% set depth, columns = attention.head_dim, attention.value_dim %}
{% set padded = (columns / (column_vectors * lanes)) | round(method="ceil") | int * column_vectors %}
{% set each_row = "UNROLL for (int r = 0; r < %d; r++)" % tile_rows %}
{{ online_softmax(attention, floats, "exp_" ~ floats) }}
#define SEEN(row) {{ "min(keys, visible(ARGS, batch, first_row + min(row, rows - 1)))" if attention.visible else "keys" }}
#define LARGER(a, b) ((a) > (b) ? (a) : (b))

// One work-item takes {{ block_rows }} rows, and walks over the keys {{ block_keys }} at a time, with a key in each lane.
KERNEL {
    const int batch = get_group_id(0) / {{ size(blocks) }}, first_row = get_group_id(0) % {{ size(blocks) }} * {{ block_rows }};
    const int rows = min({{ block_rows }}, {{ size(attention.queries) }} - first_row), keys = {{ size(attention.keys) }};
    float queries[{{ block_rows }}][{{ depth }}] __attribute__((aligned(64)));
    float largest[{{ block_rows }}];
    {{ floats }} totals[{{ block_rows }}], sums[{{ block_rows }}][{{ padded }}];
    {{ floats }} turned_keys[{{ depth }}][{{ key_vectors }}], values[{{ block_keys }}][{{ padded }}];
    for (int row = 0; row < (rows + {{ tile_rows - 1 }}) / {{ tile_rows }} * {{ tile_rows }}; row++) {
        for (int d = 0; d < {{ depth // depth_width }}; d++)
            ((float{{ depth_width if depth_width > 1 }} *)queries[row])[d] = query(ARGS, batch, first_row + min(row, rows - 1), d);
        for (int c = 0; c < {{ padded }}; c++) sums[row][c] = 0;
        largest[row] = -INFINITY;
        totals[row] = 0;
    }

    for (int first = 0; first < SEEN(rows); first += {{ block_keys }}) {
        const int count = min({{ block_keys }}, keys - first);
        NO_UNROLL for (int j = 0; j < {{ block_keys }}; j++) {
            const int at = first + min(j, count - 1);
            for (int d = 0; d < {{ depth }}; d++) ((float *)turned_keys[d])[j] = key(ARGS, batch, at, d);
            for (int c = {{ columns // lanes }}; c < {{ padded }}; c++) values[j][c] = 0;
            for (int c = 0; c < {{ columns // width }}; c++) ((float{{ width if width > 1 }} *)values[j])[c] = value(ARGS, batch, at, c);
        }
        for (int row = 0; row < rows; row += {{ tile_rows }}) {
            if (first >= SEEN(row + {{ tile_rows - 1 }})) continue;
            {{ floats }} products[{{ tile_rows }}][{{ key_vectors }}], weights[{{ tile_rows }}][{{ key_vectors }}];
            {{ each_row }} UNROLL for (int v = 0; v < {{ key_vectors }}; v++) products[r][v] = 0;
            NO_UNROLL for (int d = 0; d < {{ depth }}; d++)
                {{ each_row }} UNROLL for (int v = 0; v < {{ key_vectors }}; v++) products[r][v] += queries[row + r][d] * turned_keys[d][v];
            {{ each_row }} UNROLL for (int v = 0; v < {{ key_vectors }}; v++) weights[r][v] = products[r][v];

            float scales[{{ tile_rows }}];
            NO_UNROLL for (int r = 0; r < {{ tile_rows }}; r++) {
                const int own_row = first_row + min(row + r, rows - 1);
{% if has_whole_vectors %}
                for (int v = 0; v < count / {{ lanes }}; v++)
                    weights[r][v] = scores(ARGS, batch, own_row, first / {{ lanes }} + v, weights[r][v]);
{% endif %}
                float *single = (float *)weights[r];
                NO_UNROLL for (int j = count / {{ lanes }} * {{ lanes }}; j < count; j++) single[j] = score(ARGS, batch, own_row, first + j, single[j]);
                for (int j = count; j < {{ block_keys }}; j++) single[j] = -INFINITY;
                {{ floats }} grown{{ lanes }} = largest[row + r];
                UNROLL for (int v = 0; v < {{ key_vectors }}; v++) grown{{ lanes }} = LARGER(weights[r][v], grown{{ lanes }});
                scales[r] = 1;
                if (any(grown{{ lanes }} > largest[row + r])) {  // seldom, after the first keys
                    {{ fold_lanes("grown", lanes, "LARGER(%s, %s)") | trim | indent(20) }}
                    scales[r] = rescale(largest + row + r, grown1).s0;
                }
            }
            NO_UNROLL for (int r = 0; r < {{ tile_rows }}; r++) {
                {{ floats }} total = totals[row + r] * scales[r];
                UNROLL for (int v = 0; v < {{ key_vectors }}; v++) total += weights[r][v] = WEIGHT(weights[r][v], largest[row + r]);
                totals[row + r] = total;
            }

            NO_UNROLL for (int c = 0; c < {{ padded }}; c += {{ column_vectors }}) {
                {{ floats }} tile[{{ tile_rows }}][{{ column_vectors }}];
                {{ each_row }} UNROLL for (int v = 0; v < {{ column_vectors }}; v++) tile[r][v] = 0;
                NO_UNROLL for (int j = 0; j < count; j++)
                    {{ each_row }} UNROLL for (int v = 0; v < {{ column_vectors }}; v++) tile[r][v] += ((float *)weights[r])[j] * values[j][c + v];
                {{ each_row }} UNROLL for (int v = 0; v < {{ column_vectors }}; v++) sums[row + r][c + v] = sums[row + r][c + v] * scales[r] + tile[r][v];
            }
        }
    }

    for (int row = 0; row < rows; row++) {
        float total = 0;
        for (int lane = 0; lane < {{ lanes }}; lane++) total += ((float *)&totals[row])[lane];
        for (int c = 0; c < {{ padded }}; c++) sums[row][c] = NORMALISED(sums[row][c], total);
        for (int c = 0; c < {{ columns // width }}; c++) store(ARGS, batch, first_row + row, c, ((float{{ width if width > 1 }} *)sums[row])[c]);
    }
}
