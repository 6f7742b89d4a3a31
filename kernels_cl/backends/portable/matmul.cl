{% from "codegen/unrolled.cl" import each_acc, unrolled with context %}
{% include "backends/portable/tile.cl" %}

{% set across, down = tile.across, tile.down %}
{% set row_quads, column_quads = tile.item_rows // 4, tile.item_columns // 4 %}
{% set seats = across * down %}
{% set store = "store" if has_whole_tiles else "store_quad" %}
{% set depth_quads, share = tile.K // 4, tile.K // tile.sliced_k %}
{% set left_quads, right_quads = tile.M * depth_quads, tile.N * depth_quads %}
#define EACH_ROW UNROLL for (int r = 0; r < {{ row_quads }}; r++)
#define EACH_COLUMN UNROLL for (int c = 0; c < {{ column_quads }}; c++)
#define EACH_ACC EACH_COLUMN UNROLL for (int r = 0; r < {{ tile.item_rows }}; r++)
#define RESULT(r, c) ARGS, part, first_row + (r / 4 * {{ down }} + y) * 4 + r % 4, first_quad + c * {{ across }} + x

// The items take turns to bring a slice of each operand to local memory, where k is the slowest index.
#define LEFT_ROW(iteration) item / {{ depth_quads }} + iteration * {{ group_size // depth_quads }}
#define LEFT_QUAD(k_tile, iteration) ARGS, batch, first_row + LEFT_ROW(iteration), k_tile, item % {{ depth_quads }}
#define PUT_LEFT(type, k_tile, iteration) { \
    const type##4 quad = LEFT_AS_##type(left(LEFT_QUAD(k_tile, iteration), next_left[iteration])); \
    local type *to = (local type *)(slices + filling) + item % {{ depth_quads }} * {{ 4 * (tile.M + tile.skew) }} + LEFT_ROW(iteration); \
    to[0] = quad.x, to[{{ tile.M }}] = quad.y, to[{{ 2 * tile.M }}] = quad.z, to[{{ 3 * tile.M }}] = quad.w; \
}
{% set span, lines = tile.span, group_size // tile.span %}
#define RIGHT_COLUMN(iteration) item / {{ span * tile.K }} * {{ span }} + item % {{ span }} + iteration * {{ lines }} / {{ tile.K }} * {{ span }}
#define RIGHT_K(iteration) (item / {{ span }} % {{ tile.K }} + iteration * {{ lines }} % {{ tile.K }})
#define RIGHT_QUAD(k_tile, iteration) ARGS, batch, EXISTING(first_quad + RIGHT_COLUMN(iteration)), k_tile, RIGHT_K(iteration)
#define PUT_RIGHT(type, k_tile, iteration) *(slices + filling + {{ tile.left_quads }} + RIGHT_K(iteration) * {{ tile.N // 4 }} + RIGHT_COLUMN(iteration)) = \
    RIGHT_AS_##type(right(RIGHT_QUAD(k_tile, iteration), next_right[iteration]))

// The rows are walked to and fro, so that every product shares an operand with the one before it.
{% macro products(rows, columns, end) %}
{% for c in range(tile.item_columns) %}
{% for r in range(tile.item_rows) | sort(reverse=c is odd) %}
    acc[{{ r }}][{{ c // 4 }}].s{{ c % 4 }} += {{ rows }}[{{ r // 4 }}].s{{ r % 4 }} * {{ columns }}[{{ c // 4 }}].s{{ c % 4 }};{{ end }}
{% endfor %}
{% endfor %}
{% endmacro %}
{% if profile.avoids_addresses %}
#define MULTIPLY_float(n) { \
{{ products("rows[n]", "columns[n]", " \\") }}}
{% else %}
INLINE void multiply_float(float4 acc[][{{ column_quads }}], const float4 *rows, const float4 *columns) {
{{ products("rows", "columns", "") }}}
#define MULTIPLY_float(n) multiply_float(acc, rows[n], columns[n])
{% endif %}
{% if tile.halves %}
#define MULTIPLY_half(n) { \
{% for r in range(tile.item_rows) %}
    EACH_COLUMN acc[{{ r }}][c] += rows[n][{{ r // 4 }}].s{{ r % 4 }} * columns[n][c]; \
{% endfor %}
}
{% include "backends/portable/halves.cl" %}
{% endif %}

// A group computes {{ tile.M }} by {{ tile.N }} results, and a work-item {{ tile.item_rows }} by {{ tile.item_columns }} of them in blocks of 4 by 4.
{% if profile.sub_groups.attribute and profile.sub_groups.size >= 16 %}
{{ profile.sub_groups.attribute }}  // left to itself, the compiler may choose wider sub-groups and spill
{% endif %}
KERNEL {
    local float4 shared[{{ 2 * tile.slice_quads }}];
    const uint item = get_local_id(0), k_slice = {{ "item / %d" % seats if tile.sliced_k > 1 else 0 }}, seat = item % {{ seats }};
    // Local memory serves vectors twice as fast when pairs of neighbours read the same one.
    const uint x = seat / 2 % {{ across }}, y = seat % 2 + seat / {{ 2 * across }} * 2;
    FIND_TILE
    {{ sum_type }}4 total_acc[{{ tile.item_rows }}][{{ column_quads }}];

{% if tile.halves %}
    local int any_overflow, largest_total, largest_operand;  // as bits, which have the order of the magnitudes
    if (item == 0) any_overflow = largest_total = largest_operand = 0;
    START_HALVES
{% with type = "half" %}
{% include "backends/portable/mainloop.cl" %}

{% endwith %}

    FINISH_HALVES
    if (has_overflowed) atomic_or(&any_overflow, 1);
    atomic_max(&largest_total, as_int(total));
    atomic_max(&largest_operand, as_int(operand));
    barrier(CLK_LOCAL_MEM_FENCE);
    if (any_overflow || SHOWS_UNDERFLOW(as_float(largest_total), as_float(largest_operand)))
{% endif %}
{% with type = "float" %}
{% include "backends/portable/mainloop.cl" %}

{% endwith %}

{% if tile.sliced_k == 1 %}
{% call each_acc(tile.item_rows, column_quads) %}{{ store }}(RESULT(r, c), total_acc[r][c]);{% endcall %}
{% else %}
{% set quads = tile.slab * column_quads * seats %}
{% set iterations, slabs = -(-quads // group_size), tile.item_rows // tile.slab %}
#define EACH_SLAB UNROLL for (int slab = 0; slab < {{ slabs }}; slab++)
#define HAS_PASS iteration < {{ quads // group_size }} || item < {{ quads % group_size }}
#define EACH_PASS UNROLL for (int iteration = 0; iteration < {{ iterations }}; iteration++) if (HAS_PASS)
    // Sliced-K: the slices add their accumulators, {{ tile.slab }} of an item's rows at a time.
    local {{ sum_type }}4 *partial = (local {{ sum_type }}4 *)shared;
    {{ sum_type }}4 results[{{ slabs }}][{{ iterations }}];
    EACH_SLAB {
        if (slab) barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int r = 0; r < {{ tile.slab }}; r++)
            EACH_COLUMN (partial + k_slice * {{ quads }} + seat)[(r * {{ column_quads }} + c) * {{ seats }}] = total_acc[slab * {{ tile.slab }} + r][c];
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH_PASS {
            local const {{ sum_type }}4 *parts = partial + item + iteration * {{ group_size }};
            results[slab][iteration] = parts[0];
            UNROLL for (int other = 1; other < {{ tile.sliced_k }}; other++) results[slab][iteration] += parts[other * {{ quads }}];
        }
    }
    // With no barrier between the stores, the loads that they make overlap.
{% call unrolled("slab", slabs) %}
{% call unrolled("iteration", iterations) %}
    if (HAS_PASS) {
        const uint place = k_slice + iteration * {{ tile.sliced_k }};
        const int r = slab * {{ tile.slab }} + place / {{ column_quads }}, c = place % {{ column_quads }};
        {{ store }}(RESULT(r, c), results[slab][iteration]);
    }
{% endcall %}
{% endcall %}
{% endif %}
}
