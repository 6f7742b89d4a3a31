{# The main loop of contraction_portable.cl. It multiplies in `type`, and leaves an item's results in `totals`. #}
{% set run_steps = tile.run_steps(product.arithmetic, type) %}
{% set left_turns = -(-left_quads // group_size) %}
{% set right_turns = 0 if tile.broadcasts else -(-right_quads // group_size) %}
{% set turns = left_turns + right_turns %}
{% macro if_present(turn, quads) %}{{ "if (item < %d) " % (quads % group_size) if turn == quads // group_size }}{% endmacro %}
{% macro fetch(step) %}
{% for turn in range(left_turns) %}
{{ if_present(turn, left_quads) }}next_left[{{ turn }}] = fetch_left(LEFT_QUAD({{ step }}, {{ turn }}));
{% endfor %}
{% for turn in range(right_turns) %}
{{ if_present(turn, right_quads) }}next_right[{{ turn }}] = fetch_right(RIGHT_QUAD({{ step }}, {{ turn }}));
{% endfor %}
{% endmacro %}
{% macro put(step, turn) %}
{% if turn < left_turns %}
{{ if_present(turn, left_quads) }}PUT_LEFT({{ type }}, {{ step }}, {{ turn }});
{%- else %}
{{ if_present(turn - left_turns, right_quads) }}PUT_RIGHT({{ type }}, {{ step }}, {{ turn - left_turns }});
{%- endif %}
{% endmacro %}
{
    // While one slice of the operands is multiplied, the next goes from registers to local memory and a third is fetched.
    local {{ type }}4 *const slices = (local {{ type }}4 *)shared;
    local const {{ type }}4 *const own_left = slices + team * {{ share // 4 * (tile.rows + tile.skew) }} + y;
    local const {{ type }}4 *const own_right = slices + {{ tile.left_quads }} + team * {{ share * tile.columns // 4 }} + x;
    {{ type }}4 sums[{{ tile.item_rows }}][{{ column_quads }}], rows[2][{{ row_quads }}], columns[2][{{ column_quads }}];
    {{ left.type }} next_left[{{ left_turns }}];
    {{ right.type }} next_right[{{ right_turns or column_quads }}];
    int ready = 0, filling = 0;
    EACH_SUM totals[r][c] = 0;
    EACH_SUM sums[r][c] = 0;
    EACH_ROW rows[1][r] = 0;
    EACH_COLUMN columns[1][c] = 0;
    if (first_step < last_step) {
        {{ fetch("first_step") | indent(8) | trim }}
{% if tile.broadcasts %}
        EACH_COLUMN next_right[c] = fetch_right(OWN_WEIGHTS(first_step));
{% endif %}
{% for turn in range(turns) %}
        {{ put("first_step", turn) }}
{% endfor %}
        if ({{ "true" if is_branchless else "first_step + 1 < last_step" }}) {
            {{ fetch("min(first_step + 1, last_step - 1)") | indent(12) | trim }}
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // Each k is multiplied while the next is read, so a slice's last k is left to cover the wait after the barrier.
    NO_UNROLL for (int step = first_step; step < last_step; step++) {
        const int next = min(step + 1, last_step - 1), after_next = min(step + 2, last_step - 1);
        filling = {{ tile.slice_quads }} - ready;
{% if tile.broadcasts %}
        {{ type }}4 weights[{{ column_quads }}];
        EACH_COLUMN weights[c] = convert_{{ type }}4(right(OWN_WEIGHTS(step), next_right[c]));
        EACH_COLUMN next_right[c] = fetch_right(OWN_WEIGHTS(next));
{% endif %}
{% for k in range(share) %}
        EACH_ROW rows[{{ k % 2 }}][r] = (own_left + ready)[{{ k * tile.rows // 4 + k // 4 * tile.skew }} + r * {{ down }}];
{% if tile.broadcasts %}
        EACH_COLUMN columns[{{ k % 2 }}][c] = broadcast_{{ type }}4(weights[c], {{ k }});
{% else %}
        EACH_COLUMN columns[{{ k % 2 }}][c] = (own_right + ready)[{{ k * tile.columns // 4 }} + c * {{ across }}];
{% endif %}
        multiply_{{ type }}(sums, rows[{{ 1 - k % 2 }}], columns[{{ 1 - k % 2 }}]);
{% if run_steps and loop.first %}
        if (step % {{ run_steps }} == 0) EACH_SUM {
            totals[r][c] += convert_{{ sum_type }}4(sums[r][c]);
            sums[r][c] = 0;
        }
{% endif %}
{% for turn in range(turns) if is_branchless and k == tile.puts[turn * (tile.puts | length) // turns] %}
        {{ put("next", turn) }}
{% endfor %}
{% endfor %}
{% if is_branchless %}
        {{ fetch("after_next") | indent(8) | trim }}
{% else %}
        if (next > step) {
{% for turn in range(turns) %}
            {{ put("next", turn) }}
{% endfor %}
        }
        if (after_next > next) {
            {{ fetch("after_next") | indent(12) | trim }}
        }
{% endif %}
        ready = filling;
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    multiply_{{ type }}(sums, rows[1], columns[1]);
    // Unlike a copy, an addition does not tie the sums to the registers that vector stores need.
    EACH_SUM totals[r][c] += convert_{{ sum_type }}4(sums[r][c]);
}
