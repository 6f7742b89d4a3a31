{# What the tensor-core matmuls share: finding the tile, and the way from local memory to the store hook. #}
{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
{% with M = matmul.M, N = matmul.N, unrolls_stores = true %}
{% include "codegen/store_quad.cl" %}
{% endwith %}

{% set pitch, quads = tile.N // 4 + 2, tile.M * tile.N // 4 %}
{% set sliced_k = tile.sliced_k | default(1) %}
#define GROUP ((uint)get_group_id(0) + (uint)get_global_offset(0) / {{ group_size }})
#define FIND_TILE                                                                                      \
    const uint item = get_local_id(0), g = item % 32 / 4, t = item % 4;                                \
    const uint number = GROUP / {{ tile.split_k }}, split = GROUP % {{ tile.split_k }};                \
{% if band > 1 %}
    const uint first_tile = number / {{ size(band * column_tiles) }} * {{ band }}, in_band = number % {{ size(band * column_tiles) }}; \
    const uint height = min({{ size(row_tiles) }} - first_tile, {{ band }}u);                          \
    const int first_column = in_band / height * {{ tile.N }}, first_row = (first_tile + in_band % height) * {{ tile.M }}; \
{% else %}
    const int first_column = number % {{ size(column_tiles) }} * {{ tile.N }};                   \
    const int first_row = number / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ tile.M }}; \
{% endif %}
    const int batch = number / {{ size(column_tiles) }} / {{ size(row_tiles) }};                       \
    const int first_k_tile = split * {{ size(k_tiles_per_split) }};                                        \
    const int last_k_tile = min(first_k_tile + {{ size(k_tiles_per_split) }}, {{ size(k_tiles) }})
#define RESULT_QUADS {{ sliced_k * tile.M * pitch }}

{% for name, operand in {"left": left, "right": right}.items() %}
INLINE Fragment {{ name }}_fragment(PARAMS, int batch, int line, int k_tile, int quad, {{ operand.type }} raw) {
{% if operand.is_half and words == 2 %}
    return (Fragment){ {(uint)raw, (uint)(raw >> 32)} };
{% else %}
    return to_fragment({{ name }}(ARGS, batch, line, k_tile, quad, raw), {{ "true" if loop.first else "false" }});
{% endif %}
}

{% endfor %}
// Puts what a work-item holds of a block of 16 rows by 8 columns into local memory.
INLINE void deposit(local float4 *results, int row, int column, {{ sum_type }}4 acc) {
    local {{ sum_type }}2 *to = (local {{ sum_type }}2 *)(results + row * {{ pitch }}) + column / 2;
    to[0] = acc.xy;
    to[{{ 16 * pitch }}] = acc.zw;
}

{% if matmul.arithmetic != "exact" %}
// Splitting turns infinities and the largest floats into NaN, so what is not finite is computed again, plainly.
INLINE float4 plain_sums(PARAMS, int batch, int row, int first_column) {
    float4 acc = 0;
    NO_UNROLL for (int column = first_column; column < first_column + 4; column++) {
        float sum = 0;
        NO_UNROLL for (int i = 0; i < {{ size(k_tiles * (tile.K // 4)) }}; i++) {
            const int k_tile = i / {{ tile.K // 4 }}, quad = i % {{ tile.K // 4 }};
            const float4 a = left(ARGS, batch, row, k_tile, quad, fetch_left(ARGS, batch, row, k_tile, quad));
            const float4 b = right(ARGS, batch, column, k_tile, quad, fetch_right(ARGS, batch, column, k_tile, quad));
            sum = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
        }
        acc = (float4)(acc.yzw, sum);
    }
    return acc;
}
{% endif %}

// Whether this is the last of `count` groups to get here. It then sees what the others wrote. No group waits for another.
INLINE bool is_last(global int *counter, int count, local int *arrived) {
{% set fence = 'asm volatile("fence.acq_rel.gpu;" ::: "memory")' if profile.inline_ptx else "mem_fence(CLK_GLOBAL_MEM_FENCE)" %}
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        {{ fence }};
        *arrived = atomic_inc(counter) + 1;
        {{ fence }};
        if (*arrived == count) *counter = 0;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *arrived == count;
}

INLINE void finish(PARAMS, local float4 *shared, local int *arrived) {
    LIMIT_REGISTERS;
    FIND_TILE;
    local {{ sum_type }}4 *results = (local {{ sum_type }}4 *)shared;
{% set iterations = -(-quads // tile.group_size) %}
#define EACH_QUAD for (int iteration = 0; iteration < {{ iterations }}; iteration++) { \
    const int at = item + iteration * {{ tile.group_size }}; \
{% if matmul.stores_by_column %}
    const int row = at % {{ tile.M }}, quad = at / {{ tile.M }}; \
{% else %}
    const int row = at / {{ tile.N // 4 }}, quad = at % {{ tile.N // 4 }}; \
{% endif %}
    if ({{ "at >= %d" % quads if quads % tile.group_size else "false" }}) break; \
    local {{ sum_type }}4 *own = results + row * {{ pitch }} + quad;
    barrier(CLK_LOCAL_MEM_FENCE);
{% if sliced_k > 1 %}
    UNROLL EACH_QUAD
        {{ sum_type }}4 sum = *own;
        UNROLL for (int k_slice = 1; k_slice < {{ sliced_k }}; k_slice++) sum += own[k_slice * {{ tile.M * pitch }}];
        *own = sum;
    }
{% endif %}
{% if tile.split_k > 1 %}
    // Whichever group of a tile arrives last adds all the parts, in a fixed order.
    global {{ sum_type }} *parts = {{ buffer(partial, true) }} + number * {{ 4 * quads * tile.split_k }};
    UNROLL EACH_QUAD
        ((global {{ sum_type }}4 *)parts)[split * {{ quads }} + at] = *own;
    }
    if (!is_last({{ buffer(arrivals, true) }} + number, {{ tile.split_k }}, arrived)) return;
    UNROLL EACH_QUAD
        {{ sum_type }}4 sum = 0;
        UNROLL for (int other = 0; other < {{ tile.split_k }}; other++) {
            global const {{ sum_type }} *from = parts + 4 * (other * {{ quads }} + at);
{% if profile.inline_ptx %}
            uint x, y, z, w;
            asm volatile("ld.global.cg.v4.b32 { %0, %1, %2, %3 }, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(from));
            sum += as_{{ sum_type }}4((uint4)(x, y, z, w));
{% else %}
            sum += *(volatile global const {{ sum_type }}4 *)from;
{% endif %}
        }
        *own = sum;
    }
{% endif %}
{% if matmul.arithmetic != "exact" %}
    bool finite = true;
    UNROLL EACH_QUAD
        const float4 sum = *own;
        finite &= IS_FINITE(sum);
    }
    if (!finite) {
        NO_UNROLL EACH_QUAD
            const float4 sum = *own;
            if (!IS_FINITE(sum)) *own = plain_sums(ARGS, batch, first_row + row, first_column + 4 * quad);
        }
    }
{% endif %}
{% if store_width == 4 %}
    // Without tests for the edges, the loads of several results overlap.
    if ({{ "true" if has_whole_tiles else "first_row + %d <= %s && first_column + %d <= %s" % (tile.M, size(matmul.M), tile.N, size(matmul.N)) }}) {
        _Pragma("unroll {{ iterations if iterations <= 8 else iterations // 2 }}") EACH_QUAD
            store(ARGS, batch, first_row + row, first_column / 4 + quad, *own);
        }
        return;
    }
{% endif %}
    {{ "NO_UNROLL" if store_width == 4 else '_Pragma("unroll 2")' }} EACH_QUAD
        store_quad(ARGS, batch, first_row + row, first_column / 4 + quad, *own);
    }
}

{% block mainloop %}{% endblock %}
{% endblock %}
