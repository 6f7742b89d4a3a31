{# The main loop of matmul.cl. It multiplies in `type`, and leaves an item's results in `total_acc`. #}
{% set flush_every = tile.flush_every(matmul.arithmetic, type) %}
{% set left_loads = -(-left_quads // group_size) %}
{% set right_loads = -(-right_quads // group_size) %}
{% set iterations = left_loads + right_loads %}
{% macro if_present(iteration, quads) %}{{ "if (item < %d) " % (quads % group_size) if iteration == quads // group_size }}{% endmacro %}
{% macro fetch(k_tile) %}
{% for iteration in range(left_loads) %}
{{ if_present(iteration, left_quads) }}next_left[{{ iteration }}] = fetch_left(LEFT_QUAD({{ k_tile }}, {{ iteration }}));
{% endfor %}
{% for iteration in range(right_loads) %}
{{ if_present(iteration, right_quads) }}next_right[{{ iteration }}] = fetch_right(RIGHT_QUAD({{ k_tile }}, {{ iteration }}));
{% endfor %}
{% endmacro %}
{% macro put(k_tile, iteration) %}
{% if iteration < left_loads %}
{{ if_present(iteration, left_quads) }}PUT_LEFT({{ type }}, {{ k_tile }}, {{ iteration }});
{%- else %}
{{ if_present(iteration - left_loads, right_quads) }}PUT_RIGHT({{ type }}, {{ k_tile }}, {{ iteration - left_loads }});
{%- endif %}
{% endmacro %}
{% macro refill() %}
        if (next > k_tile) {
{% for iteration in range(iterations) %}
            {{ put("next", iteration) }}
{% endfor %}
        }
        if (after_next > next) {
            {{ fetch("after_next") | indent(12) | trim }}
        }
{% endmacro %}
{
    // While one slice of the operands is multiplied, the next goes from registers to local memory and a third is fetched.
    local {{ type }}4 *const slices = (local {{ type }}4 *)shared;
    local const {{ type }}4 *const own_left = slices + k_slice * {{ share // 4 * (tile.M + tile.skew) }} + y;
    local const {{ type }}4 *const own_right = slices + {{ tile.left_quads }} + k_slice * {{ share * tile.N // 4 }} + x;
    {{ type }}4 acc[{{ tile.item_rows }}][{{ column_quads }}], rows[2][{{ row_quads }}], columns[2][{{ column_quads }}];
    {{ left.type }} next_left[{{ left_loads }}];
    {{ right.type }} next_right[{{ right_loads }}];
    int ready = 0, filling = 0;
    EACH_ACC total_acc[r][c] = 0;
    EACH_ACC acc[r][c] = 0;
    EACH_ROW rows[1][r] = 0;
    EACH_COLUMN columns[1][c] = 0;
    if (first_k_tile < last_k_tile) {
        {{ fetch("first_k_tile") | indent(8) | trim }}
{% for iteration in range(iterations) %}
        {{ put("first_k_tile", iteration) }}
{% endfor %}
        if ({{ "true" if is_branchless else "first_k_tile + 1 < last_k_tile" }}) {
            {{ fetch("min(first_k_tile + 1, last_k_tile - 1)") | indent(12) | trim }}
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    // Each k is multiplied while the next is read, so a slice's last k is left to cover the wait after the barrier.
    NO_UNROLL for (int k_tile = first_k_tile; k_tile < last_k_tile; k_tile++) {
        const int next = min(k_tile + 1, last_k_tile - 1), after_next = min(k_tile + 2, last_k_tile - 1);
        filling = {{ tile.slice_quads }} - ready;
{% if profile.is_short_of_registers %}
        // With branches after them, a compiler may put off all the products, and keep their operands until then.
{{ refill() }}{% endif %}
{% for k in range(share) %}
        EACH_ROW rows[{{ k % 2 }}][r] = (own_left + ready)[{{ k * tile.M // 4 + k // 4 * tile.skew }} + r * {{ down }}];
        EACH_COLUMN columns[{{ k % 2 }}][c] = (own_right + ready)[{{ k * tile.N // 4 }} + c * {{ across }}];
        MULTIPLY_{{ type }}({{ 1 - k % 2 }});
{% if flush_every and loop.first %}
        if (k_tile % {{ flush_every }} == 0) EACH_ACC {
            total_acc[r][c] += convert_{{ sum_type }}4(acc[r][c]);
            acc[r][c] = 0;
        }
{% endif %}
{% for iteration in range(iterations) if is_branchless and k == tile.puts[iteration * (tile.puts | length) // iterations] %}
        {{ put("next", iteration) }}
{% endfor %}
{% endfor %}
{% if is_branchless %}
        {{ fetch("after_next") | indent(8) | trim }}
{% elif not profile.is_short_of_registers %}
{{ refill() }}{% endif %}
        ready = filling;
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    MULTIPLY_{{ type }}(1);
    // Unlike a copy, an addition does not tie the accumulators to the registers that vector stores need.
    EACH_ACC total_acc[r][c] += convert_{{ sum_type }}4(acc[r][c]);
}
