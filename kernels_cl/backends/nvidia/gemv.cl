{% extends "backends/nvidia/stage.cl" %}
{% block stage %}
{% set matrices, is_dense = projection.matrices, projection.bits == 16 %}
{% set blocks_down, row_tiles = division.down * matrices, -(-rows // 8) %}
{% set warps, sliced_k, ahead = group_size // 32, division.sliced_k, division.ahead %}
{% set group_tiles = warps // sliced_k * division.down %}
{% include "backends/nvidia/units_%s.cl" % ("dense" if is_dense else "nbits") %}
{% if rows == 1 %}
{% include "backends/nvidia/stage_row.cl" %}
{% endif %}
{{ mma("multiply", 1, row_tiles) }}
#define EACH_BLOCK UNROLL for (int m = 0; m < {{ blocks_down }}; m++)
#define EACH_ROW_TILE UNROLL for (int n = 0; n < {{ row_tiles }}; n++)
#define LOAD_WEIGHTS(i, unit) EACH_BLOCK weights[i][m] = load_unit(ARGS, m % {{ matrices }}, own_tile + m / {{ matrices }}, unit)
{% if rows > 1 %}
#define LOAD_ROWS(i, unit) EACH_ROW_TILE activations[i][n] = packed[((unit) * {{ row_tiles }} + n) * 32]
{% endif %}

typedef struct { {{ "StagedRow row; " if rows == 1 }}float partial[{{ warps * blocks_down }}][{{ rows }}][16]; } Locals;

// A warp multiplies {{ blocks_down }} tiles of 16 columns with {{ rows }} rows, over one of {{ sliced_k }} slices of K. It loads {{ ahead }} units ahead.
STAGE {
    LIMIT_REGISTERS;
    const int item = get_local_id(0), warp = item / 32, g = item % 32 / 4, t = item % 4;
    const int block = group % {{ size(blocks) }}, first_tile = group / {{ size(blocks) }} * {{ group_tiles }};
    const int own_tile = first_tile + warp / {{ sliced_k }} * {{ division.down }};
    const int first_unit = warp % {{ sliced_k }} * {{ division.rounds * ahead }};

    Unit weights[{{ ahead }}][{{ blocks_down }}];
    UNROLL for (int i = 0; i < {{ ahead }}; i++) LOAD_WEIGHTS(i, first_unit + i);
{% if rows == 1 %}
    stage_row(ARGS, 0, &locals->row, exchange, progress);
{% else %}
    AWAIT;
    global const uint4 *packed = (global const uint4 *){{ buffer(packed) }} + block * {{ division.units * rows * 4 }} + item % 32;
    uint4 activations[{{ ahead }}][{{ row_tiles }}];
    UNROLL for (int i = 0; i < {{ ahead }}; i++) LOAD_ROWS(i, first_unit + i);
{% endif %}
    float4 acc[{{ blocks_down }}][{{ row_tiles }}];
    EACH_BLOCK EACH_ROW_TILE acc[m][n] = 0;

{% macro round(loads_more) %}
        UNROLL for (int i = 0; i < {{ ahead }}; i++) {
            Fragment rights[2][{{ row_tiles }}];
            EACH_ROW_TILE {
                const uint4 x = {{ "locals->row.halves[4 * (unit + i) + t]" if rows == 1 else "activations[i][n]" }};
                rights[0][n] = (Fragment){ {x.x, x.y} }, rights[1][n] = (Fragment){ {x.z, x.w} };
            }
            EACH_BLOCK {
                Fragment lefts[4];
                unpack(weights[i][m], m % {{ matrices }}, lefts);
{% if is_dense %}
                UNROLL for (int chunk = 0; chunk < 2; chunk++) multiply(exchange, acc[m], lefts + 2 * chunk, rights[chunk]);
{% else %}
                float4 unscaled[{{ row_tiles }}];
                EACH_ROW_TILE unscaled[n] = 0;
                UNROLL for (int chunk = 0; chunk < 2; chunk++) multiply(exchange, unscaled, lefts + 2 * chunk, rights[chunk]);
                EACH_ROW_TILE acc[m][n] += unscaled[n] * scales_of(weights[i][m], m % {{ matrices }}).xxyy;
{% endif %}
            }
{% if loads_more %}
            LOAD_WEIGHTS(i, unit + i + {{ ahead }});
{% if rows > 1 %}
            LOAD_ROWS(i, unit + i + {{ ahead }});
{% endif %}
{% endif %}
        }
{% endmacro %}
    int unit = first_unit;
{% if division.rounds > 1 %}
    NO_UNROLL for (int round = 1; round < {{ division.rounds }}; round++, unit += {{ ahead }}) {
{{ round(true) }}    }
{% endif %}
    {
{{ round(false) }}    }

    EACH_BLOCK EACH_ROW_TILE {
{% for i in range(4) %}
        if (8 * n + 2 * t + {{ i % 2 }} < {{ rows }}) locals->partial[warp * {{ blocks_down }} + m][8 * n + 2 * t + {{ i % 2 }}][OWN_COLUMN(g, {{ i // 2 }})] = acc[m][n].s{{ i }};
{% endfor %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% set neighbours = projection.neighbours %}
    for (int result = item * {{ neighbours }}; result < {{ group_tiles * 16 * rows }}; result += {{ group_size * neighbours }}) {
        const int place = result % 16, tile = result / 16 % {{ group_tiles }}, row = result / {{ 16 * group_tiles }};
        const int first = (tile / {{ division.down }} * {{ sliced_k * division.down }} + tile % {{ division.down }}) * {{ matrices }};
        float sums[{{ neighbours * matrices }}] = {0};
        UNROLL for (int i = 0; i < {{ sliced_k * matrices }}; i++) UNROLL for (int n = 0; n < {{ neighbours }}; n++)
            sums[n * {{ matrices }} + i % {{ matrices }}] += locals->partial[first + i / {{ matrices }} * {{ blocks_down }} + i % {{ matrices }}][row][place + n];
        const int own_row = block * {{ rows }} + row, column = (first_tile + tile) * 16 + place;
        if (column < {{ projection.N }}{{ " && own_row < " ~ size(projection.M) if rows > 1 }})
            store(ARGS, own_row, column / {{ neighbours }}{% for m in range(neighbours * matrices) %}, sums[{{ m }}]{% endfor %});
    }
}
{% endblock %}
