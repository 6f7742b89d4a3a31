{% from "backends/cpu/fold_lanes.cl" import fold_lanes %}
{% set floats, columns = "float%d" % lanes, matmul.N %}
{% set each_row = "UNROLL for (int r = 0; r < %d; r++)" % tile_rows %}
{% set each_column = "UNROLL for (int c = 0; c < %d; c++)" % columns %}
{{ find_segment }}

// One work-item takes {{ block_rows }} rows, {{ tile_rows }} at a time. Each result is a vector of partial sums until the end.
KERNEL {
    const int batch = get_group_id(0) / {{ size(blocks) }}, first_row = get_group_id(0) % {{ size(blocks) }} * {{ block_rows }};
    const int end_row = min(first_row + {{ block_rows }}, {{ size(matmul.M) }});
    for (int row = first_row; row < end_row; row += {{ tile_rows }}) {
        {{ floats }} tile[{{ tile_rows }}][{{ columns }}], sums[{{ tile_rows }}][{{ columns }}];
        {{ each_row }} {{ each_column }} tile[r][c] = 0;
        NO_UNROLL for (int segment = 0; segment < {{ matmul.K // segment }}; segment++) {
            global const unaligned_{{ floats }} *lines[{{ tile_rows }}];
            {{ each_row }} lines[r] = (global const unaligned_{{ floats }} *)find_segment(ARGS, batch, min(row + r, end_row - 1), segment);
            NO_UNROLL for (int v = 0; v < {{ segment // lanes }}; v++)
                {{ each_row }} {{ each_column }} tile[r][c] += lines[r][v] * right(ARGS, batch, c, segment * {{ segment // lanes }} + v);
        }
        {{ each_row }} {{ each_column }} sums[r][c] = tile[r][c];
        NO_UNROLL for (int r = 0; r < min({{ tile_rows }}, end_row - row); r++)
            NO_UNROLL for (int c = 0; c < {{ columns }}; c++) {
                const {{ floats }} sum{{ lanes }} = sums[r][c];
                {{ fold_lanes("sum", lanes, "%s + %s") | trim | indent(16) }}
                store(ARGS, batch, row + r, c, sum1);
            }
    }
}
