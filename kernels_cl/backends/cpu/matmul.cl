{% set tile_columns = tile.vectors * lanes %}
{% set floats, sums = "float%d" % lanes, sum_type ~ lanes %}
{# With `in_pairs`, each operand in the main loop is an int that holds two k. #}
{% set operands = sums if in_pairs else floats %}
{% set each_sum = "UNROLL for (int r = 0; r < %d; r++) UNROLL for (int v = 0; v < %d; v++)" % (tile.M, tile.vectors) %}
#if defined(__x86_64__) || defined(__aarch64__)
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define PREFETCH(address)  // the standard prefetch() can be a real call, which pushes the tile out of its registers
#endif

INLINE void prefetch_right(PARAMS, int batch, int panel, int vector, int k) {
{{ prefetch_right | indent(4, true) }}
}

INLINE void prefetch_results(PARAMS, int batch, int row, int vector) {
{{ prefetch_results | indent(4, true) }}
}

{% if in_pairs %}
typedef int __attribute__((may_alias)) Pair;
typedef short Shorts __attribute__((ext_vector_type({{ 2 * lanes }})));
typedef int Products __attribute__((ext_vector_type({{ 2 * lanes }})));
// x86's instruction that multiplies pairs of 16-bit integers, and adds each pair.
INLINE {{ sums }} pair_sums({{ sums }} left, {{ sums }} right) {
    const Shorts a = __builtin_astype(left, Shorts), b = __builtin_astype(right, Shorts);
#ifdef {{ "__AVX512BW__" if lanes == 16 else "__AVX2__" }}
    return __builtin_ia32_pmaddwd{{ 32 * lanes }}(a, b);
#else  // Intel's compiler has no builtins, but knows this spelling
    const Products products = __builtin_convertvector(a, Products) * __builtin_convertvector(b, Products);
    return products.even + products.odd;
#endif
}

{% endif %}
{% if segment %}
{{ find_segment }}

{% endif %}
// One work-item computes a block of tiles, {{ block_depth }} k at a time. A tile is {{ tile.M }} rows by {{ tile.vectors }} vectors, held in registers.
KERNEL {
    const int rows = {{ size(matmul.M) }}, columns = {{ size(matmul.N) }}, depth = {{ size(matmul.K) }};
    const uint row_blocks = {{ size(row_blocks) }}, column_blocks = {{ size(column_blocks) }}, group = get_group_id(0);
    const ulong row_block = group / column_blocks % row_blocks, column_block = group % column_blocks;
    const int batch = group / column_blocks / row_blocks;
    const int first_row = row_block * {{ size(row_tiles) }} / row_blocks * {{ tile.M }};
    const int end_row = (row_block + 1) * {{ size(row_tiles) }} / row_blocks * {{ tile.M }};
    const int first_panel = column_block * {{ size(panels) }} / column_blocks;
    const int end_panel = (column_block + 1) * {{ size(panels) }} / column_blocks;
    {{ sums }} totals[{{ block_vectors // tile.vectors }}][{{ block_rows }}][{{ tile.vectors }}];

    int first_k = 0;
    do {
        const int end_k = min(first_k + {{ block_depth }}, depth);
{% if not segment %}
{% set scalar, vector = ("short" if in_pairs else "float"), left_width if left_width > 1 else "" %}
        {{ scalar }} gathered[{{ block_rows }}][{{ block_depth + 16 - block_depth % 16 }}] __attribute__((aligned(64)));
{% set loops = ["for (int row = first_row; row < end_row; row++)", "for (int run = 0; run < (end_k - first_k) / %d; run++)" % left_width] %}
        {{ loops[left_runs_down | int] }}
            {{ loops[1 - left_runs_down] }}
                (({{ scalar }}{{ vector }} *)gathered[row - first_row])[run] =
                    {{ "convert_short%s(convert_int%s" % (vector, vector) if in_pairs else "(" }}(left(ARGS, batch, min(row, rows - 1), first_k / {{ left_width }} + run)));
{% endif %}
        for (int panel = first_panel; panel < end_panel; panel++) {
{% if in_pairs %}
            {{ sums }} packed[{{ (block_depth + 1) // 2 }}][{{ tile.vectors }}];
            NO_UNROLL for (int v = 0; v < {{ tile.vectors }}; v++)
                NO_UNROLL for (int k = first_k; k < end_k; k += 2) {
                    const {{ sums }} low = convert_{{ sums }}(right(ARGS, batch, panel, v, k));
                    const {{ sums }} high = k + 1 < end_k ? convert_{{ sums }}(right(ARGS, batch, panel, v, k + 1)) : 0;
                    packed[(k - first_k) / 2][v] = (low & 0xffff) | high << 16;
                }
{% elif not right_in_place %}
            {{ floats }} packed[{{ block_depth }}][{{ tile.vectors }}];
            NO_UNROLL for (int v = 0; v < {{ tile.vectors }}; v++)
                NO_UNROLL for (int k = first_k; k < end_k; k++) packed[k - first_k][v] = right(ARGS, batch, panel, v, k);
{% endif %}
            // While it works on these weights, each tile asks for a share of the next.
            const bool wraps = panel + 1 == end_panel && end_k < depth;
            const int next_panel = wraps ? first_panel : panel + 1;
            const int next_k = wraps ? end_k : panel + 1 == end_panel ? 0 : first_k;
            const int present = columns % {{ tile_columns }} ? min({{ tile_columns }}, columns - panel * {{ tile_columns }}) : {{ tile_columns }};
            for (int row = first_row; row < end_row; row += {{ tile.M }}) {
                const int share = min((row - first_row) / {{ tile.M }}, {{ tile.vectors - 1 }});
                if (end_k == depth)
                    NO_UNROLL for (int r = 0; r < {{ tile.M }}; r++)
                        UNROLL for (int v = 0; v < {{ tile.vectors }}; v++) prefetch_results(ARGS, batch, row + r, panel * {{ tile.vectors }} + v);
                {{ operands }} tile[{{ tile.M }}][{{ tile.vectors }}];
                {{ each_sum }} tile[r][v] = 0;
{% if in_pairs %}
                NO_UNROLL for (int pair = 0; pair < (end_k - first_k + 1) / 2; pair++)
                    {{ each_sum }}
                        tile[r][v] += pair_sums(((const Pair *)gathered[row - first_row + r])[pair], packed[pair][v]);
{% else %}
                NO_UNROLL for (int start = first_k; start < end_k; start += {{ segment or block_depth }}) {
{% if segment %}
                    global const float *lines[{{ tile.M }}];
                    UNROLL for (int r = 0; r < {{ tile.M }}; r++)
                        lines[r] = find_segment(ARGS, batch, min(row + r, rows - 1), (uint)start / {{ segment }});
{% endif %}
                    NO_UNROLL for (int k = 0; k < {{ segment or "end_k - start" }}; k++) {
                        prefetch_right(ARGS, batch, next_panel, share, next_k + start - first_k + k);
                        {{ floats }} weights[{{ tile.vectors }}];
                        UNROLL for (int v = 0; v < {{ tile.vectors }}; v++)
                            weights[v] = {{ "right(ARGS, batch, panel, v, start + k)" if right_in_place else "packed[start - first_k + k][v]" }};
                        {{ each_sum }}
                            tile[r][v] += {{ "lines[r][k]" if segment else "gathered[row - first_row + r][k]" }} * weights[v];
                    }
                }
{% endif %}

                // With one block of k, every tile passes through the same few cache lines.
                {{ sums }} (*total)[{{ tile.vectors }}] = {{ "true" if stores_down else "depth > %d" % block_depth }} ? totals[panel - first_panel] + (row - first_row) : totals[0];
                if (first_k == 0) {
                    {{ each_sum }} total[r][v] = convert_{{ sums }}(tile[r][v]);
                } else {
                    {{ each_sum }} total[r][v] += convert_{{ sums }}(tile[r][v]);
                }
{% if not stores_down %}
                if (end_k < depth) continue;
                NO_UNROLL for (int r = 0; r < min({{ tile.M }}, rows - row); r++) {
{% if has_whole_store %}
                    for (int v = 0; v < present / {{ lanes }}; v++)
                        store_whole(ARGS, batch, row + r, panel * {{ tile.vectors }} + v, total[r][v]);
{% endif %}
                    // Intel's compiler loses the sums when it makes vectors of this loop.
                    _Pragma("clang loop vectorize(disable)")
                    for (int v = {{ "present / %d * %d" % (lanes, lanes // store_width) if has_whole_store else 0 }}; v < present / {{ store_width }}; v++)
                        store(ARGS, batch, row + r, panel * {{ tile_columns // store_width }} + v,
                              (({{ sum_type }}{{ store_width if store_width > 1 }} *)total[r])[v]);
                }
{% endif %}
            }
{% if stores_down %}
            if (end_k < depth) continue;
            // Neighbouring rows are neighbours in memory, so each column of the block is stored as one run.
            NO_UNROLL for (int c = 0; c < present; c++) {
                const int column = panel * {{ tile_columns }} + c, last_row = min(end_row, rows);
                NO_UNROLL for (int row = first_row; row < last_row;) {
                    const {{ sum_type }} *at = (const {{ sum_type }} *)totals[panel - first_panel][row - first_row] + c;
                    if (row % {{ lanes }} == 0 && row + {{ lanes }} <= last_row) {
                        store_down(ARGS, batch, row / {{ lanes }}, column, ({{ sums }})({% for lane in range(lanes) %}at[{{ lane * tile_columns }}]{{ ", " if not loop.last }}{% endfor %}));
                        row += {{ lanes }};
                    } else {
                        store(ARGS, batch, row++, column, *at);
                    }
                }
            }
{% endif %}
        }
        first_k += {{ block_depth }};
    } while (first_k < depth);
}
