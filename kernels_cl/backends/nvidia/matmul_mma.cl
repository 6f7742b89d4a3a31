{% extends "backends/nvidia/matmul_base.cl" %}
{% block mainloop %}
{% import "generic/reduction_team.cl" as row_team with context %}
{% set down, across, chunks = tile.warp_rows // 16, tile.warp_columns // 8, tile.K // 16 %}
{% set warps_across, warps_down = tile.N // tile.warp_columns, tile.M // tile.warp_rows %}
{{ mma("multiply", down, across) }}
#define EACH_ACC UNROLL for (int i = 0; i < {{ down * across }}; i++)
#define LEFT_QUAD(k_tile) ARGS, batch, first_row + row + 8 * r, k_tile, 4 * chunk + t
#define RIGHT_QUAD(k_tile) ARGS, batch, first_column + column + 8 * c + g, k_tile, 4 * chunk + t
#define FETCH(k_tile) if ((k_tile) < last_k_tile) { \
    UNROLL for (int r = 0; r < {{ 2 * down }}; r++) next_left[chunk][r] = fetch_left(LEFT_QUAD(k_tile)); \
    UNROLL for (int c = 0; c < {{ across }}; c++) next_right[chunk][c] = fetch_right(RIGHT_QUAD(k_tile)); }

// A warp computes {{ tile.warp_rows }} by {{ tile.warp_columns }} results over one k-tile in every {{ tile.sliced_k }}, and fetches one k-tile ahead.
KERNEL {
    local float4 shared[RESULT_QUADS];
    local int arrived;
{{ row_team.scratch(reduction) if reduction }}    EXCHANGE({{ 2 * down + across }});
    FIND_TILE;
    const int warp = item / 32, k_slice = warp / {{ warps_across * warps_down }};
    const int row = warp / {{ warps_across }} % {{ warps_down }} * {{ tile.warp_rows }} + g;
    const int column = warp % {{ warps_across }} * {{ tile.warp_columns }};
    {{ left.type }} next_left[{{ chunks }}][{{ 2 * down }}];
    {{ right.type }} next_right[{{ chunks }}][{{ across }}];
    float4 acc[{{ down * across }}];
    {{ sum_type }}4 total_acc[{{ down * across }}];
    EACH_ACC acc[i] = 0, total_acc[i] = 0;

{# Emulation has barriers, so there every slice of K takes as many iterations as the first. #}
{% set blank = "" if profile.inline_ptx else "k_tile >= last_k_tile ? to_fragment(0, true) : " %}
    int k_tile = first_k_tile + k_slice;
    UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) FETCH(k_tile)
    NO_UNROLL for (; k_tile{{ " - k_slice" if blank }} < last_k_tile; k_tile += {{ tile.sliced_k }}) {
{% if flush_every %}
        EACH_ACC acc[i] = 0;
{% endif %}
        UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) {
            Fragment lefts[{{ 2 * down }}], rights[{{ across }}];
            UNROLL for (int r = 0; r < {{ 2 * down }}; r++) lefts[r] = {{ blank }}left_fragment(LEFT_QUAD(k_tile), next_left[chunk][r]);
            UNROLL for (int c = 0; c < {{ across }}; c++) rights[c] = {{ blank }}right_fragment(RIGHT_QUAD(k_tile), next_right[chunk][c]);
            FETCH(k_tile + {{ tile.sliced_k }})
            multiply(exchange, acc, lefts, rights);
        }
{% if flush_every %}
        EACH_ACC total_acc[i] += convert_{{ sum_type }}4(acc[i]);
{% endif %}
    }

    EACH_ACC deposit(shared, k_slice * {{ tile.M }} + row + i / {{ across }} * 16, column + i % {{ across }} * 8 + 2 * t,
                     {{ "total_acc[i]" if flush_every else "convert_%s4(acc[i])" % sum_type }});
    finish(ARGS, shared, &arrived);
{% if reduction %}

    // The last group to finish these rows reduces them.
    if (!{{ size(fuses_reduction) }} || !is_last({{ buffer(arrivals, true) }} + first_row / {{ tile.M }}, {{ size(column_tiles) }}, &arrived)) return;
    UNROLL for (int first = 0; first < {{ tile.M }}; first += {{ group_size // reduction.team }}) {
    const int member = item % {{ reduction.team }}, wanted_row = first_row + first + item / {{ reduction.team }};
    const int row = min(wanted_row, min(first_row + {{ tile.M }}, {{ size(reduction.count) }}) - 1);
{{ row_team.reduce(reduction, 1) }}    if (wanted_row == row) {
{{ reduction.stores | indent(8, true) }}
    }
{% if reduction.stages | selectattr("shuffled", "lt", reduction.team) | list %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
    }
{% endif %}
}
{% endblock %}
