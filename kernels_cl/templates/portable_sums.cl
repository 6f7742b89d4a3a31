{# The main loop of contraction_portable.cl. It multiplies in `type`, and leaves an item's results in `totals`. #}
{% set run_steps = tile.run_steps(product.arithmetic, type) %}
{% macro fetch(step) %}
{{ shared_out(left_quads) }} next_left[turn] = fetch_left(LEFT_QUAD({{ step }}));
{% if not tile.broadcasts %}
{{ shared_out(right_quads) }} next_right[turn] = fetch_right(RIGHT_QUAD({{ step }}));
{% endif %}
{% endmacro %}
{% macro put(step) %}
{{ shared_out(left_quads) }} {
    const {{ type }}4 quad = convert_{{ type }}4(left(LEFT_QUAD({{ step }}), next_left[turn]));
    local {{ type }} *to = (local {{ type }} *)filling + item % {{ depth_quads }} * {{ 4 * (tile.rows + tile.skew) }} + LEFT_ROW;
{% for lane in range(4) %}
    to[{{ lane * tile.rows }}] = quad.s{{ lane }};
{% endfor %}
}
{% if not tile.broadcasts %}
{{ shared_out(right_quads) }}
    *(filling + {{ tile.left_quads }} + RIGHT_K * {{ tile.columns // 4 }} + RIGHT_COLUMN) = convert_{{ type }}4(right(RIGHT_QUAD({{ step }}), next_right[turn]));
{% endif %}
{% endmacro %}
{% macro read(k) %}
UNROLL for (int r = 0; r < {{ row_quads }}; r++) rows[{{ k % 2 }}][r] = (ready + own_left)[{{ k * tile.rows // 4 + k // 4 * tile.skew }} + r * {{ down }}];
{% if not tile.broadcasts %}
EACH_COLUMN columns[{{ k % 2 }}][c] = (ready + own_right)[{{ k * tile.columns // 4 }} + c * {{ across }}];
{% endif %}
{% endmacro %}
{
    // While one slice of the operands is multiplied, the next lies in local memory and a third is on its way to registers.
    local {{ type }}4 *const slices = (local {{ type }}4 *)shared, *ready = slices, *filling = slices;
    {{ type }}4 sums[{{ tile.item_rows }}][{{ column_quads }}], rows[2][{{ row_quads }}], columns[2][{{ column_quads }}];
    {{ left.type }} next_left[{{ -(-left_quads // group_size) }}];
    {{ right.type }} next_right[{{ -(-right_quads // group_size) }}];
    EACH_SUM totals[r][c] = 0;
    EACH_SUM sums[r][c] = 0;
    if (first_step < last_step) {
        {{ fetch("first_step") | indent(8) | trim }}
{% if tile.broadcasts %}
        EACH_COLUMN next_right[c] = fetch_right(OWN_WEIGHTS(first_step));
{% endif %}
        {{ put("first_step") | indent(8) | trim }}
    }
    if (first_step + 1 < last_step) {
        {{ fetch("first_step + 1") | indent(8) | trim }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    {{ read(0) | indent(4) | trim }}

    NO_UNROLL for (int step = first_step; step < last_step; step++) {
        filling = slices + ((step - first_step) & 1 ? 0 : {{ tile.slice_quads }});
{% if tile.broadcasts %}
        {{ type }}4 weights[{{ column_quads }}];
        EACH_COLUMN weights[c] = convert_{{ type }}4(right(OWN_WEIGHTS(step), next_right[c]));
{% endif %}
        if (step + 1 < last_step) {
            {{ put("step + 1") | indent(12) | trim }}
{% if tile.broadcasts %}
            EACH_COLUMN next_right[c] = fetch_right(OWN_WEIGHTS(step + 1));
{% endif %}
            if (step + 2 < last_step) {
                {{ fetch("step + 2") | indent(16) | trim }}
            }
        }
{% for k in range(share) %}
{% if loop.last %}
        barrier(CLK_LOCAL_MEM_FENCE);
        ready = filling;
{% endif %}
        {{ read((k + 1) % share) | indent(8) | trim }}
{% if tile.broadcasts %}
        EACH_COLUMN columns[{{ k % 2 }}][c] = broadcast_{{ type }}4(weights[c], {{ k }});
{% endif %}
        MULTIPLY(rows[{{ k % 2 }}], columns[{{ k % 2 }}]);
{% endfor %}
{% if run_steps %}
        if (step % {{ run_steps }} == {{ run_steps - 1 }} || step + 1 == last_step) EACH_SUM {
            totals[r][c] += convert_{{ sum_type }}4(sums[r][c]);
            sums[r][c] = 0;
        }
{% endif %}
    }
{% if not run_steps %}
    EACH_SUM totals[r][c] += sums[r][c];  // unlike a copy, this leaves the compiler free to place the sums in registers
{% endif %}
}
