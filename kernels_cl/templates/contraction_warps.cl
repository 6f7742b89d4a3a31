{% extends "contraction_tensor.cl" %}
{% block steps %}
{% set down, across, chunks = tile.warp_rows // 16, tile.warp_columns // 8, tile.depth // 16 %}
{% set warps_across, warps_down = tile.columns // tile.warp_columns, tile.rows // tile.warp_rows %}
{{ warp_product("multiply", down, across) }}
#define EACH_SUM UNROLL for (int i = 0; i < {{ down * across }}; i++)
#define FETCH(step)                                                                                      \
    UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) {                                          \
        UNROLL for (int r = 0; r < {{ 2 * down }}; r++)                                                  \
            next_left[chunk][r] = left(ARGS, batch, first_row + row + 8 * r, step, 4 * chunk + t);       \
        UNROLL for (int c = 0; c < {{ across }}; c++)                                                    \
            next_right[chunk][c] = right(ARGS, batch, first_column + column + 8 * c + g, step, 4 * chunk + t); \
    }

// A warp computes {{ tile.warp_rows }} by {{ tile.warp_columns }} results over every {{ tile.teams }}th step, and fetches one step ahead.
KERNEL {
    local float4 shared[RESULT_QUADS];
    local int arrived;
    EXCHANGE({{ 2 * down + across }});
    FIND_TILE;
    const int warp = item / 32, team = warp / {{ warps_across * warps_down }};
    const int row = warp / {{ warps_across }} % {{ warps_down }} * {{ tile.warp_rows }} + g;
    const int column = warp % {{ warps_across }} * {{ tile.warp_columns }};
    float4 next_left[{{ chunks }}][{{ 2 * down }}], next_right[{{ chunks }}][{{ across }}], sums[{{ down * across }}];
    {{ sum_type }}4 totals[{{ down * across }}];
    EACH_SUM sums[i] = 0, totals[i] = 0;

{# Emulation has barriers, so there every team takes as many turns as the first. #}
{% set idle = "" if profile.inline_ptx else " - team" %}
    int step = first_step + team;
    if (step < last_step) FETCH(step)
    NO_UNROLL for (; step{{ idle }} < last_step; step += {{ tile.teams }}) {
        Words lefts[{{ chunks }}][{{ 2 * down }}], rights[{{ chunks }}][{{ across }}];
        UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) {
            UNROLL for (int r = 0; r < {{ 2 * down }}; r++) lefts[chunk][r] = to_words({{ "step >= last_step ? 0 : " if idle }}next_left[chunk][r], true);
            UNROLL for (int c = 0; c < {{ across }}; c++) rights[chunk][c] = to_words({{ "step >= last_step ? 0 : " if idle }}next_right[chunk][c], false);
        }
        if (step + {{ tile.teams }} < last_step) FETCH(step + {{ tile.teams }})
{% if run_steps %}
        EACH_SUM sums[i] = 0;
{% endif %}
        UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) multiply(exchange, sums, lefts[chunk], rights[chunk]);
{% if run_steps %}
        EACH_SUM totals[i] += convert_{{ sum_type }}4(sums[i]);
{% endif %}
    }

    EACH_SUM deposit(shared, team * {{ tile.rows }} + row + i / {{ across }} * 16, column + i % {{ across }} * 8 + 2 * t,
                     {{ "totals[i]" if run_steps else "convert_%s4(sums[i])" % sum_type }});
    finish(ARGS, shared, &arrived);
}
{% endblock %}
