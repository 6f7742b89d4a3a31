{% from "codegen/unrolled.cl" import each_acc, unrolled with context %}
{% include "backends/portable/tile.cl" %}
{% set rows, column_quads, across, down = tile.item_rows, tile.item_columns // 4, tile.across, tile.down %}
#define EACH_ROW UNROLL for (int r = 0; r < {{ rows }}; r++)
#define EACH_COLUMN UNROLL for (int c = 0; c < {{ column_quads }}; c++)
#define EACH_ACC EACH_ROW EACH_COLUMN
#define ROW(r) first_row + y * {{ rows }} + (r)
#define QUAD(c) first_quad + (c) * {{ across }} + x
{% set own_rows, own_row = (1, "x %% %d" % rows) if tile.broadcasts else (rows, "r") %}
#define LEFT_AT(r, unit) ARGS, batch, ROW({{ own_row }}), k_tile, unit{% for n in range(terms) %}, terms[r][{{ n }}]{% endfor +%}
#define RIGHT_AT(c, k) ARGS, batch, EXISTING(QUAD(c)), k_tile, k
{% if image %}
#define RIGHT(c, k) (has_right(RIGHT_AT(c, k)) ? read_imagef({{ image }}, locate_right(RIGHT_AT(c, k)) >> 2) : (float4)0)
{% else %}
#define RIGHT(c, k) right(RIGHT_AT(c, k), fetch_right(RIGHT_AT(c, k)))
{% endif %}
{% if tile.multiplied_as == "half" %}
{% include "backends/portable/halves.cl" %}
{% elif tile.multiplied_as == "int" %}
{{ profile.integer_dot.preamble }}
INLINE int dot_bytes(uint a, uint b, int c) { return {{ profile.integer_dot.code }}; }
INLINE int4 dot_columns(uint a, uint4 b, int4 c) {
    return (int4)(dot_bytes(a, b.x, c.x), dot_bytes(a, b.y, c.y), dot_bytes(a, b.z, c.z), dot_bytes(a, b.w, c.w));
}
#define COLUMN(n) ARGS, batch, 4 * EXISTING(QUAD(c)) + n
#define RIGHT_WORD(n) right_word(COLUMN(n), k_tile, unit)
{% endif %}
{% if tile.broadcasts %}
{{ profile.sub_groups.preamble }}
#define WORD_OF(word, lane) sub_group_broadcast(as_uint(word), lane)
#define BROADCAST_float(v, lane) as_float4((uint4)(WORD_OF(v.x, lane), WORD_OF(v.y, lane), WORD_OF(v.z, lane), WORD_OF(v.w, lane)))
#define BROADCAST_half(v, lane) as_half4((uint2)(WORD_OF(v.lo, lane), WORD_OF(v.hi, lane)))
{% endif %}

{% macro mainloop(type) %}
{% set flush_every = tile.flush_every(matmul.arithmetic, type) %}
    {
        {{ type }}4 acc[{{ rows }}][{{ column_quads }}];
        EACH_ACC total_acc[r][c] = 0, acc[r][c] = 0;
        NO_UNROLL for (int k_tile = first_k_tile; k_tile < last_k_tile; k_tile++) {
{% if tile.broadcasts %}
            const {{ type }}4 own = LEFT_AS_{{ type }}(left(LEFT_AT(0, x / {{ rows }})));
{% endif %}
            NO_UNROLL for (int unit = 0; unit < {{ tile.K // 4 }}; unit++) {
                {{ type }}4 columns[4][{{ column_quads }}];
{% for c in range(column_quads) %}
{% for k in range(4) %}
                columns[{{ k }}][{{ c }}] = {{ "convert_%s4" % type if k else "RIGHT_AS_" ~ type }}(RIGHT({{ c }}, 4 * unit + {{ k }}));
{% endfor %}
{% endfor %}
{% for r in range(rows) %}
                {
                    const int r = {{ r }};
{% if tile.broadcasts %}
                    const {{ type }}4 row = BROADCAST_{{ type }}(own, unit * {{ rows }} + r);
{% else %}
                    const {{ type }}4 row = LEFT_AS_{{ type }}(left(LEFT_AT(r, unit)));
{% endif %}
{% for k in range(4) %}
                    EACH_COLUMN acc[r][c] += row.s{{ k }} * columns[{{ k }}][c];
{% endfor %}
                }
{% endfor %}
            }
{% if flush_every %}
            if (k_tile % {{ flush_every }} == {{ flush_every - 1 }}) EACH_ACC {
                total_acc[r][c] += convert_{{ sum_type }}4(acc[r][c]);
                acc[r][c] = 0;
            }
{% endif %}
        }
        EACH_ACC total_acc[r][c] += convert_{{ sum_type }}4(acc[r][c]);
    }
{% endmacro %}
// A work-item computes {{ rows }} by {{ tile.item_columns }} results. Its neighbours take the next columns of the same rows.
{{ profile.sub_groups.attribute if tile.broadcasts or tile.multiplied_as == "int" }}
KERNEL {
{% if tile.broadcasts %}
    const int x = get_sub_group_local_id(), y = get_sub_group_id();
{% else %}
    const int x = get_local_id(0) % {{ across }}, y = get_local_id(0) / {{ across }};
{% endif %}
    FIND_TILE
{% if terms %}
    int terms[{{ own_rows }}][{{ terms }}];
{% for n in range(terms) %}
{% call unrolled("r", own_rows) %}terms[r][{{ n }}] = row_term{{ n }}(ARGS, batch, ROW({{ own_row }}));{% endcall %}
{% endfor %}
{% endif %}
    {{ sum_type }}4 total_acc[{{ rows }}][{{ column_quads }}];
{% if tile.multiplied_as == "int" %}
    // The sum of (a - p)(b - q) is that of ab, less q times that of a - p, less p times that of b.
    int row_sums[{{ rows }}];
    int4 column_sums[{{ column_quads }}];
    EACH_ACC total_acc[r][c] = 0, row_sums[r] = 0, column_sums[c] = 0;
    NO_UNROLL for (int k_tile = first_k_tile; k_tile < last_k_tile; k_tile++) {
        uint words[{{ rows }}][4];
{% for r in range(rows) %}
{% for unit in range(4) %}
        { const int r = {{ r }}; words[r][{{ unit }}] = left_word(LEFT_AT(r, {{ unit }})); }
{% endfor %}
{% endfor %}
{% for unit in range(4) %}
        EACH_ROW row_sums[r] = dot_bytes(words[r][{{ unit }}], 0x01010101, row_sums[r]);
{% call unrolled("c", column_quads) %}
        const int unit = {{ unit }};
        const uint4 columns = (uint4)(RIGHT_WORD(0), RIGHT_WORD(1), RIGHT_WORD(2), RIGHT_WORD(3));
        column_sums[c] = dot_columns(0x01010101, columns, column_sums[c]);
        EACH_ROW total_acc[r][c] = dot_columns(words[r][unit], columns, total_acc[r][c]);
{% endcall %}
{% endfor %}
    }
    const uint depth = max(last_k_tile - first_k_tile, 0) * {{ tile.K }};
{% call each_acc(rows, column_quads) %}
        const uint p = left_zero(ARGS, batch, ROW(r));
        const uint4 q = (uint4)(right_zero(COLUMN(0)), right_zero(COLUMN(1)), right_zero(COLUMN(2)), right_zero(COLUMN(3)));
        total_acc[r][c] = as_int4(as_uint4(total_acc[r][c]) - q * (row_sums[r] - p * depth) - p * as_uint4(column_sums[c]));
{% endcall %}
{% else %}
{% if tile.multiplied_as == "half" %}
    START_HALVES
{{ mainloop("half") }}
    FINISH_HALVES
{% if tile.broadcasts %}
    if (sub_group_any(has_overflowed) || SHOWS_UNDERFLOW(sub_group_reduce_max(total), sub_group_reduce_max(operand)))
{% else %}
    if (has_overflowed || SHOWS_UNDERFLOW(total, operand))
{% endif %}
{% endif %}
{{ mainloop("float") }}
{% endif %}
{% call each_acc(rows, column_quads) %}{{ "store" if has_whole_tiles else "store_quad" }}(ARGS, part, ROW(r), QUAD(c), total_acc[r][c]);{% endcall %}
}
