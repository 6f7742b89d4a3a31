{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
{% set matrices, units, stage_quads = projection.matrices, k_tile // 32, rows * k_tile // 8 %}
{% set down = blocks // matrices %}
{% include "backends/nvidia/async_copy.cl" %}
{% include "backends/nvidia/units_nbits.cl" %}
{% import "backends/nvidia/wgmma.cl" as wgmma with context %}
{% from "backends/nvidia/bulk_pipeline.cl" import bulk_pipeline with context %}
{{ wgmma }}
{{ wgmma.wgmma_product("product", rows, 2 * units) }}
{{ bulk_pipeline(stages, stage_quads) }}
#define EACH_BLOCK UNROLL for (int m = 0; m < {{ blocks }}; m++)
#define OWN_TILE(m) ARGS, (m) % {{ matrices }}, own_tile + (m) / {{ matrices }}
#define LOAD_WEIGHTS(m, k_tile) UNROLL for (int i = 0; i < {{ units }}; i++) weights[m][i] = load_unit(OWN_TILE(m), (k_tile) * {{ units }} + i)

// The product is transposed: a warp holds {{ blocks }} tiles of 16 columns as left operands, and {{ rows }} rows pass through local memory.
// While one warp group unpacks, the tensor cores work for another.
KERNEL {
    PIPELINE;
    EXCHANGE({{ 4 * units }});
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4, row_tile = (uint)get_group_id(0) % {{ size(row_tiles) }};
    const int own_tile = ((uint)get_group_id(0) / {{ size(row_tiles) }} * {{ group_size // 32 }} + get_local_id(0) / 32) * {{ down }};
    global const float4 *source = (global const float4 *){{ buffer(packed) }} + row_tile * {{ k_tiles * stage_quads }};

    Unit weights[{{ blocks }}][{{ units }}];
    EACH_BLOCK LOAD_WEIGHTS(m, 0);
    start_pipeline(stages, mbarriers, source, {{ k_tiles }});
    float acc[{{ blocks }}][{{ rows // 2 }}];
    EACH_BLOCK UNROLL for (int i = 0; i < {{ rows // 2 }}; i++) acc[m][i] = 0;

    NO_UNROLL for (int k_tile = 0; k_tile < {{ k_tiles }}; k_tile++) {
        local const float4 *stage;
        EACH_BLOCK {
            Fragment lefts[{{ 4 * units }}];
            UNROLL for (int i = 0; i < {{ units }}; i++) {
                unpack(weights[m][i], m % {{ matrices }}, lefts + 4 * i);
                const float2 scales = scales_of(weights[m][i], m % {{ matrices }});
                const uint factors[2] = {paired(scales.x, scales.x), paired(scales.y, scales.y)};
                UNROLL for (int w = 0; w < 8; w++) lefts[4 * i + w / 2].at[w % 2] = fma_halves(lefts[4 * i + w / 2].at[w % 2], factors[w / 2 % 2], 0x80008000);
            }
            if (m == 0) stage = acquire(stages, mbarriers, source, {{ k_tiles }}, k_tile);
            start_product(acc[m], lefts, stage, 1, exchange);
            LOAD_WEIGHTS(m, k_tile + 1);
            prefetch_unit(OWN_TILE(m), (k_tile + 4) * {{ units }} + g / 2);
            await_product(acc[m]);
        }
        release(mbarriers, k_tile);
    }

    // Rows past the end are copies of the last, so storing them there needs no test, and the epilogue's loads overlap.
    UNROLL for (int d = 0; d < {{ down }}; d++) {
        const int pair = (own_tile + d) * 8 + g;
        if (pair < {{ projection.N // 2 }}) UNROLL for (int i = 0; i < {{ rows // 4 }}; i++) {
            const int at = i / 2 * 4 + i % 2, row = row_tile * {{ rows }} + i / 2 * 8 + 2 * t + i % 2;
            store(ARGS, min(row, {{ size(projection.M) }} - 1), pair
                {%- for m in range(matrices) %}, (float2)(acc[d * {{ matrices }} + {{ m }}][at], acc[d * {{ matrices }} + {{ m }}][at + 2]){% endfor %});
        }
    }
}
{% endblock %}
