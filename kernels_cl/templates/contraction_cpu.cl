// One work-item computes a block of {{ row_tiles }} by {{ panels }} tiles. It gathers a slice of the left operand once,
// then runs a tile of {{ tile_rows }} rows by {{ vectors }} vectors, held in registers, over it.
{% set block_rows, tile_columns = row_tiles * tile_rows, vectors * lanes %}
{% set floats, sums = "float%d" % lanes, sum_type ~ lanes %}
KERNEL {
    const int group = get_group_id(0);
    const int first_row = group % {{ size(row_blocks) }} * {{ block_rows }};
    const int first_panel = group / {{ size(row_blocks) }} % {{ size(column_blocks) }} * {{ panels }};
    const int batch = group / {{ size(row_blocks) }} / {{ size(column_blocks) }};
    const int rows = min({{ block_rows }}, {{ size(product.rows) }} - first_row);
    const int columns = min({{ panels * tile_columns }}, {{ size(product.columns) }} - first_panel * {{ tile_columns }});
    float gathered[{{ block_rows }}][{{ block_depth + 16 - block_depth % 16 }}] __attribute__((aligned(64)));
    {{ sums }} totals[{{ block_rows }}][{{ panels * vectors }}];

    int first_k = 0;
    do {
        const int depth = min({{ block_depth }}, {{ size(product.depth) }} - first_k);
        for (int row = 0; row < (rows + {{ tile_rows - 1 }}) / {{ tile_rows }} * {{ tile_rows }}; row++)
            for (int run = 0; run < depth / {{ left_width }}; run++)
                ((float{{ left_width if left_width > 1 }} *)gathered[row])[run] =
                    left(ARGS, batch, first_row + min(row, rows - 1), first_k / {{ left_width }} + run);

        for (int panel = 0; panel * {{ tile_columns }} < columns; panel++) {
{% if not reads_in_place %}
            {{ floats }} packed[{{ block_depth }}][{{ vectors }}];
            for (int k = 0; k < depth; k++)
                for (int v = 0; v < {{ vectors }}; v++) packed[k][v] = right(ARGS, batch, first_panel + panel, v, first_k + k);
{% endif %}
            for (int row = 0; row < rows; row += {{ tile_rows }}) {
                {{ floats }} tile[{{ tile_rows }}][{{ vectors }}];
                UNROLL for (int r = 0; r < {{ tile_rows }}; r++)
                    UNROLL for (int v = 0; v < {{ vectors }}; v++) tile[r][v] = 0;
                for (int k = 0; k < depth; k++) {
                    {{ floats }} weights[{{ vectors }}];
                    UNROLL for (int v = 0; v < {{ vectors }}; v++)
                        weights[v] = {{ "right(ARGS, batch, first_panel + panel, v, first_k + k)" if reads_in_place else "packed[k][v]" }};
                    UNROLL for (int r = 0; r < {{ tile_rows }}; r++)
                        UNROLL for (int v = 0; v < {{ vectors }}; v++) tile[r][v] += gathered[row + r][k] * weights[v];
                }
                UNROLL for (int r = 0; r < {{ tile_rows }}; r++)
                    UNROLL for (int v = 0; v < {{ vectors }}; v++) {
                        {{ sums }} *total = &totals[row + r][panel * {{ vectors }} + v];
                        *total = first_k ? *total + convert_{{ sums }}(tile[r][v]) : convert_{{ sums }}(tile[r][v]);
                    }
            }
        }
        first_k += {{ block_depth }};
    } while (first_k < {{ size(product.depth) }});

    for (int row = 0; row < rows; row++)
        for (int vector = 0; vector < columns / {{ store_width }}; vector++)
            store(ARGS, batch, first_row + row, first_panel * {{ tile_columns // store_width }} + vector,
                  (({{ sum_type }}{{ store_width if store_width > 1 }} *)totals[row])[vector]);
}
