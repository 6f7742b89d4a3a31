{% with M = matmul.M, N = matmul.N %}
{% include "codegen/store_quad.cl" %}
{% endwith %}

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
    const type##4 quad = convert_##type##4(left(LEFT_QUAD(k_tile, iteration), next_left[iteration])); \
    local type *to = (local type *)(slices + filling) + item % {{ depth_quads }} * {{ 4 * (tile.M + tile.skew) }} + LEFT_ROW(iteration); \
    to[0] = quad.x, to[{{ tile.M }}] = quad.y, to[{{ 2 * tile.M }}] = quad.z, to[{{ 3 * tile.M }}] = quad.w; \
}
// Columns past the end repeat the last ones, which costs less than a test.
#define EXISTING(quad) {{ "(quad)" if last_quad is none else "min((int)(quad), %s)" % size(last_quad) }}
{% if tile.broadcasts %}
// A sub-group shares its columns. Each of its items holds their weights for one k, and hands them to the others.
#define OWN_WEIGHTS(k_tile) ARGS, batch, EXISTING(first_quad + c * {{ across }} + x), k_tile, y
#define BROADCAST(word, k) sub_group_broadcast(as_uint(word), k)
#define broadcast_float4(v, k) as_float4((uint4)(BROADCAST(v.x, k), BROADCAST(v.y, k), BROADCAST(v.z, k), BROADCAST(v.w, k)))
#define broadcast_half4(v, k) as_half4((uint2)(BROADCAST(v.lo, k), BROADCAST(v.hi, k)))
{% else %}
{% set span, lines = tile.span, group_size // tile.span %}
#define RIGHT_COLUMN(iteration) item / {{ span * tile.K }} * {{ span }} + item % {{ span }} + iteration * {{ lines }} / {{ tile.K }} * {{ span }}
#define RIGHT_K(iteration) (item / {{ span }} % {{ tile.K }} + iteration * {{ lines }} % {{ tile.K }})
#define RIGHT_QUAD(k_tile, iteration) ARGS, batch, EXISTING(first_quad + RIGHT_COLUMN(iteration)), k_tile, RIGHT_K(iteration)
#define PUT_RIGHT(type, k_tile, iteration) *(slices + filling + {{ tile.left_quads }} + RIGHT_K(iteration) * {{ tile.N // 4 }} + RIGHT_COLUMN(iteration)) = \
    convert_##type##4(right(RIGHT_QUAD(k_tile, iteration), next_right[iteration]))
{% endif %}

// The rows are walked to and fro, so that every product shares an operand with the one before it.
INLINE void multiply_float(float4 acc[][{{ column_quads }}], const float4 *rows, const float4 *columns) {
{% for c in range(tile.item_columns) %}
{% for r in range(tile.item_rows) | sort(reverse=c is odd) %}
    acc[{{ r }}][{{ c // 4 }}].s{{ c % 4 }} += rows[{{ r // 4 }}].s{{ r % 4 }} * columns[{{ c // 4 }}].s{{ c % 4 }};
{% endfor %}
{% endfor %}
}
{% if tile.halves %}

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
INLINE void multiply_half(half4 acc[][{{ column_quads }}], const half4 *rows, const half4 *columns) {
{% for r in range(tile.item_rows) %}
    EACH_COLUMN acc[{{ r }}][c] += rows[{{ r // 4 }}].s{{ r % 4 }} * columns[c];
{% endfor %}
}
{% endif %}

// A group computes {{ tile.M }} by {{ tile.N }} results, and a work-item {{ tile.item_rows }} by {{ tile.item_columns }} of them in blocks of 4 by 4.
{% if tile.broadcasts %}
__attribute__((intel_reqd_sub_group_size({{ down }})))
{% endif %}
KERNEL {
    local float4 shared[{{ 2 * tile.slice_quads }}];
{% if tile.broadcasts %}
    const uint x = get_sub_group_id(), y = get_sub_group_local_id(), item = x * {{ down }} + y, k_slice = 0;
{% else %}
    const uint item = get_local_id(0), k_slice = {{ "item / %d" % seats if tile.sliced_k > 1 else 0 }}, seat = item % {{ seats }};
    // Local memory serves vectors twice as fast when pairs of neighbours read the same one.
    const uint x = seat / 2 % {{ across }}, y = seat % 2 + seat / {{ 2 * across }} * 2;
{% endif %}
    const uint group = get_group_id(0);
    const int first_quad = group % {{ size(column_tiles) }} * {{ tile.N // 4 }};
    const int first_row = group / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ tile.M }};
    const uint part = group / {{ size(column_tiles) }} / {{ size(row_tiles) }}, batch = part / {{ tile.split_k }};
    const int first_k_tile = part % {{ tile.split_k }} * {{ size(k_tiles_per_split) }};
    const int last_k_tile = min(first_k_tile + {{ size(k_tiles_per_split) }}, {{ size(k_tiles) }});
    {{ sum_type }}4 total_acc[{{ tile.item_rows }}][{{ column_quads }}];

{% if tile.halves %}
    local int has_overflowed, has_large_total;
    if (item == 0) has_overflowed = has_large_total = 0;
{% with type = "half" %}
{% include "backends/portable/mainloop.cl" %}

{% endwith %}

    // Halves are good enough unless a sum left their range, or all are so small that underflow shows.
    float4 largest = 0, zero_if_finite = 0;
    EACH_ACC {
        largest = fmax(largest, fabs(total_acc[r][c]));
        zero_if_finite += total_acc[r][c] * 0;
    }
    if (any(isnan(zero_if_finite))) atomic_or(&has_overflowed, 1);
    if (any(largest > 0x1p-12f * sqrt((float){{ size(matmul.K) }}))) atomic_or(&has_large_total, 1);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (has_overflowed || !has_large_total)
{% endif %}
{% with type = "float" %}
{% include "backends/portable/mainloop.cl" %}

{% endwith %}

{% if tile.sliced_k == 1 %}
    EACH_ACC {{ store }}(RESULT(r, c), total_acc[r][c]);
{% else %}
{% set quads = tile.slab * column_quads * seats %}
{% set iterations, slabs = -(-quads // group_size), tile.item_rows // tile.slab %}
#define EACH_SLAB UNROLL for (int slab = 0; slab < {{ slabs }}; slab++)
#define EACH_PASS UNROLL for (int iteration = 0; iteration < {{ iterations }}; iteration++) if (iteration < {{ quads // group_size }} || item < {{ quads % group_size }})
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
    EACH_SLAB EACH_PASS {
        const uint place = k_slice + iteration * {{ tile.sliced_k }};
        const int r = slab * {{ tile.slab }} + place / {{ column_quads }}, c = place % {{ column_quads }};
        {{ store }}(RESULT(r, c), results[slab][iteration]);
    }
{% endif %}
}
