{% include "store_quad.cl" %}

{% set across, down = tile.columns // tile.item_columns, tile.rows // tile.item_rows %}
{% set row_quads, column_quads = tile.item_rows // 4, tile.item_columns // 4 %}
{% set left_quads, right_quads = tile.rows * tile.depth // 4, tile.columns * tile.depth // 4 %}
{% set left_turns, right_turns = -(-left_quads // group_size), -(-right_quads // group_size) %}
{% set pitch = tile.rows + 4 %}
#define LEFT_QUAD ARGS, batch, first_row + at / {{ tile.depth // 4 }}, step + 1, at % {{ tile.depth // 4 }}
#define RIGHT_QUAD ARGS, batch, first_quad + at % {{ tile.columns // 4 }}, step + 1, at / {{ tile.columns // 4 }}
#define EACH_SUM UNROLL for (int r = 0; r < {{ tile.item_rows }}; r++) UNROLL for (int c = 0; c < {{ column_quads }}; c++)

// A group computes {{ tile.rows }} by {{ tile.columns }} results, and a work-item {{ tile.item_rows }} by {{ tile.item_columns }} of them in blocks of 4 by 4.
// While one slice of the operands is multiplied from local memory, the next is on its way into registers.
KERNEL {
    local float4 shared[{{ tile.local_floats // 4 }}];
    const int item = get_local_id(0), group = get_group_id(0);
    const int first_quad = group % {{ size(column_tiles) }} * {{ tile.columns // 4 }};
    const int first_row = group / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ tile.rows }};
    const int part = group / {{ size(column_tiles) }} / {{ size(row_tiles) }}, batch = part / {{ tile.splits }};
    const int team = item / {{ across * down }}, seat = item % {{ across * down }};
{% if across == 16 %}
    const int x = seat % 8 + seat / 32 % 2 * 8, y = seat / 8 % 4 + seat / 64 * 4;  // 32 neighbours read 8 by 4 vectors
{% else %}
    const int x = seat % {{ across }}, y = seat / {{ across }};
{% endif %}
    const int first_step = part % {{ tile.splits }} * {{ size(steps_per_split) }};
    const int last_step = min(first_step + {{ size(steps_per_split) }}, {{ size(steps) }});

    float4 sums[{{ tile.item_rows }}][{{ column_quads }}];
    {{ left.type }} next_left[{{ left_turns }}];
    {{ right.type }} next_right[{{ right_turns }}];
    EACH_SUM sums[r][c] = 0;
{% if run_steps %}
    int4 totals[{{ tile.item_rows }}][{{ column_quads }}];
    EACH_SUM totals[r][c] = 0;
{% endif %}

    for (int step = first_step - 1; step < last_step; step++) {
        const bool more = step + 1 < last_step;
        if (more) {
            UNROLL for (int turn = 0; turn < {{ left_turns }}; turn++) {
                const int at = (item + turn * {{ group_size }}) % {{ left_quads }};
                next_left[turn] = fetch_left(LEFT_QUAD);
            }
            UNROLL for (int turn = 0; turn < {{ right_turns }}; turn++) {
                const int at = (item + turn * {{ group_size }}) % {{ right_quads }};
                next_right[turn] = fetch_right(RIGHT_QUAD);
            }
        }
        if (step >= first_step) {
            local const float4 *lefts = shared + (step & 1) * {{ tile.depth * (pitch + tile.columns) // 4 }};
            local const float4 *rights = lefts + {{ tile.depth * pitch // 4 }};
            UNROLL for (int i = 0; i < {{ tile.depth // tile.teams }}; i++) {
                const int k = team * {{ tile.depth // tile.teams }} + i;
                float4 column[{{ column_quads }}];
                UNROLL for (int c = 0; c < {{ column_quads }}; c++) column[c] = rights[k * {{ tile.columns // 4 }} + c * {{ across }} + x];
                UNROLL for (int r = 0; r < {{ row_quads }}; r++) {
                    const float4 row = lefts[k * {{ pitch // 4 }} + r * {{ down }} + y];
                    UNROLL for (int c = 0; c < {{ column_quads }}; c++) {
{% for lane in range(4) %}
                        sums[4 * r + {{ lane }}][c] += row.s{{ lane }} * column[c];
{% endfor %}
                    }
                }
            }
{% if run_steps %}
            if (!more || step % {{ run_steps }} == {{ run_steps - 1 }}) EACH_SUM {
                totals[r][c] += convert_int4(sums[r][c]);
                sums[r][c] = 0;
            }
{% endif %}
        }
        if (more) {
            local float4 *lefts = shared + (~step & 1) * {{ tile.depth * (pitch + tile.columns) // 4 }};
            UNROLL for (int turn = 0; turn < {{ left_turns }}; turn++) {
                const int at = item + turn * {{ group_size }};
                local float *to = (local float *)lefts + at % {{ tile.depth // 4 }} * {{ 4 * pitch }} + at / {{ tile.depth // 4 }};
                if ({{ "at < %d" % left_quads if left_quads % group_size else "true" }}) {
                    const float4 quad = left(LEFT_QUAD, next_left[turn]);
{% for lane in range(4) %}
                    to[{{ lane * pitch }}] = quad.s{{ lane }};
{% endfor %}
                }
            }
            UNROLL for (int turn = 0; turn < {{ right_turns }}; turn++) {
                const int at = item + turn * {{ group_size }};
                if ({{ "at < %d" % right_quads if right_quads % group_size else "true" }}) lefts[{{ tile.depth * pitch // 4 }} + at] = right(RIGHT_QUAD, next_right[turn]);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

{% set results = "totals" if run_steps else "sums" %}
{% if tile.teams == 1 %}
    EACH_SUM store_quad(ARGS, part, first_row + (r / 4 * {{ down }} + y) * 4 + r % 4, first_quad + c * {{ across }} + x, {{ results }}[r][c]);
{% else %}
{% set quads = tile.rows * tile.columns // 4 %}
    local {{ sum_type }}4 *partial = (local {{ sum_type }}4 *)shared;
    EACH_SUM partial[team * {{ quads }} + ((r / 4 * {{ down }} + y) * 4 + r % 4) * {{ tile.columns // 4 }} + c * {{ across }} + x] = {{ results }}[r][c];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int at = item; at < {{ quads }}; at += {{ group_size }}) {
        {{ sum_type }}4 sum = partial[at];
        for (int other = 1; other < {{ tile.teams }}; other++) sum += partial[other * {{ quads }} + at];
        store_quad(ARGS, part, first_row + at / {{ tile.columns // 4 }}, first_quad + at % {{ tile.columns // 4 }}, sum);
    }
{% endif %}
}
