{% extends "backends/nvidia/matmul_base.cl" %}
{% block steps %}
{% import "generic/reduction_team.cl" as row_team with context %}
{% set down, across, chunks = tile.warp_rows // 16, tile.warp_columns // 8, tile.depth // 16 %}
{% set warps_across, warps_down = tile.columns // tile.warp_columns, tile.rows // tile.warp_rows %}
{{ warp_product("multiply", down, across) }}
#define EACH_SUM UNROLL for (int i = 0; i < {{ down * across }}; i++)
#define LEFT_QUAD(step) ARGS, batch, first_row + row + 8 * r, step, 4 * chunk + t
#define RIGHT_QUAD(step) ARGS, batch, first_column + column + 8 * c + g, step, 4 * chunk + t
#define FETCH(step) if ((step) < last_step) { \
    UNROLL for (int r = 0; r < {{ 2 * down }}; r++) next_left[chunk][r] = fetch_left(LEFT_QUAD(step)); \
    UNROLL for (int c = 0; c < {{ across }}; c++) next_right[chunk][c] = fetch_right(RIGHT_QUAD(step)); }

// A warp computes {{ tile.warp_rows }} by {{ tile.warp_columns }} results over one step in every {{ tile.teams }}, and fetches one of its steps ahead.
KERNEL {
    local float4 shared[RESULT_QUADS];
    local int arrived;
{{ row_team.scratch(tail) if tail }}    EXCHANGE({{ 2 * down + across }});
    FIND_TILE;
    const int warp = item / 32, team = warp / {{ warps_across * warps_down }};
    const int row = warp / {{ warps_across }} % {{ warps_down }} * {{ tile.warp_rows }} + g;
    const int column = warp % {{ warps_across }} * {{ tile.warp_columns }};
    {{ left.type }} next_left[{{ chunks }}][{{ 2 * down }}];
    {{ right.type }} next_right[{{ chunks }}][{{ across }}];
    float4 sums[{{ down * across }}];
    {{ sum_type }}4 totals[{{ down * across }}];
    EACH_SUM sums[i] = 0, totals[i] = 0;

{# Emulation has barriers, so there every team takes as many turns as the first. #}
{% set blank = "" if profile.inline_ptx else "step >= last_step ? to_words(0, true) : " %}
    int step = first_step + team;
    UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) FETCH(step)
    NO_UNROLL for (; step{{ " - team" if blank }} < last_step; step += {{ tile.teams }}) {
{% if run_steps %}
        EACH_SUM sums[i] = 0;
{% endif %}
        UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) {
            Words lefts[{{ 2 * down }}], rights[{{ across }}];
            UNROLL for (int r = 0; r < {{ 2 * down }}; r++) lefts[r] = {{ blank }}left_words(LEFT_QUAD(step), next_left[chunk][r]);
            UNROLL for (int c = 0; c < {{ across }}; c++) rights[c] = {{ blank }}right_words(RIGHT_QUAD(step), next_right[chunk][c]);
            FETCH(step + {{ tile.teams }})
            multiply(exchange, sums, lefts, rights);
        }
{% if run_steps %}
        EACH_SUM totals[i] += convert_{{ sum_type }}4(sums[i]);
{% endif %}
    }

    EACH_SUM deposit(shared, team * {{ tile.rows }} + row + i / {{ across }} * 16, column + i % {{ across }} * 8 + 2 * t,
                     {{ "totals[i]" if run_steps else "convert_%s4(sums[i])" % sum_type }});
    finish(ARGS, shared, &arrived);
{% if tail %}

    // The last group to finish these rows reduces them.
    if (!{{ size(has_tail) }} || !is_last({{ buffer(arrivals, true) }} + first_row / {{ tile.rows }}, {{ size(column_tiles) }}, &arrived)) return;
    UNROLL for (int first = 0; first < {{ tile.rows }}; first += {{ group_size // tail.team }}) {
    const int member = item % {{ tail.team }}, wanted_row = first_row + first + item / {{ tail.team }};
    const int row = min(wanted_row, min(first_row + {{ tile.rows }}, {{ size(tail.count) }}) - 1);
{{ row_team.reduce(tail, 1) }}    if (wanted_row == row) {
{{ tail.stores | indent(8, true) }}
    }
{% if tail.stages | selectattr("shuffled", "lt", tail.team) | list %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
    }
{% endif %}
}
{% endblock %}
