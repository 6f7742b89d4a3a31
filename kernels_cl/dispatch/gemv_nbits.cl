{% set floats, per_word, tile_columns = "float%d" % width, 32 // bits, across * width %}
{% set matrices, shared = range(matmul.weights | length), "local " if team > 1 else "" %}
// A field below the bits of 2^23 is that float plus the field, which saves a slow conversion.
#define FIELD(word, number) as_{{ floats }}((word) >> {{ bits }} * (number) & {{ 2 ** bits - 1 }}u | 0x4b000000u)

#define EACH_MATRIX UNROLL for (int m = 0; m < {{ matrices | length }}; m++)

// {{ team }} work-items share the length of a row, and {{ across }} of them the {{ tile_columns }} columns of a tile.
KERNEL {
    const int item = get_local_id(0), row = get_group_id(0) % {{ size(matmul.M) }};
    const int first_tile = get_group_id(0) / {{ size(matmul.M) }} * {{ tiles_per_group }};
    {{ shared }}{{ floats }} partial[{{ matrices | length }}][{{ group_size }}];
    {{ shared }}float partial_squares[{{ group_size }}];
{% if tiles_per_group > 1 %}
    for (int tile = first_tile; tile < min(first_tile + {{ tiles_per_group }}, {{ tiles }}); tile++) {
{% else %}
    {
        const int tile = first_tile;
{% endif %}
        {{ floats }} sums[{{ matrices | length }}];
        EACH_MATRIX sums[m] = 0;
        float4 squares = 0;
        for (int unit = item / {{ across }}; unit < {{ units }}; unit += {{ team }}) {
            const int part = item % {{ across }};
{% for m in matrices %}
            const {{ floats }} zero{{ m }} = zeros{{ m }}(ARGS, tile, unit, part);
            {{ floats }} even{{ m }} = 0, odd{{ m }} = 0;
{% endfor %}
            {{ "" if profile.is_short_of_registers else "UNROLL " }}for (int w = 0; w < {{ "(int)" ~ passed(unit_size // per_word) if profile.hides_loop_counts else unit_size // per_word }}; w++) {
{% for m in matrices %}
                const uint{{ width }} word{{ m }} = words{{ m }}(ARGS, tile, unit * {{ unit_size // per_word }} + w, part);
{% endfor %}
                UNROLL for (int quad = 0; quad < {{ per_word // 4 }}; quad++) {
                    const int at = unit * {{ unit_size // 4 }} + w * {{ per_word // 4 }} + quad;
                    float4 x = left(ARGS, row, at);
{% if matmul.norm %}
                    squares += x * x;
                    x *= gain(ARGS, at);
{% endif %}
{% for m in matrices %}
{% for lane in range(4) %}
                    {{ "odd" if lane % 2 else "even" }}{{ m }} += x.s{{ lane }} * (FIELD(word{{ m }}, 4 * quad + {{ lane }}) - {{ ("(0x1p23f + zero%d)" if whole_zeros[m] else "0x1p23f - zero%d") % m }});
{% endfor %}
{% endfor %}
                }
            }
{% for m in matrices %}
            sums[{{ m }}] += (even{{ m }} + odd{{ m }}) * scales{{ m }}(ARGS, tile, unit, part);
{% endfor %}
        }
        EACH_MATRIX partial[m][item] = sums[m];
        partial_squares[item] = squares.x + squares.y + squares.z + squares.w;
{% if team > 1 %}
        barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
        for (int place = item; place < min({{ tile_columns }}, {{ matmul.N }} - tile * {{ tile_columns }}); place += {{ group_size }}) {
            float totals[{{ matrices | length }}], all_squares = 0;
            EACH_MATRIX totals[m] = 0;
            UNROLL for (int member = 0; member < {{ team }}; member++) {
                EACH_MATRIX totals[m] += (({{ shared }}const float *)partial[m])[member * {{ tile_columns }} + place];
                all_squares += partial_squares[member * {{ across }}];
            }
            store(ARGS, row, tile * {{ tile_columns }} + place, {% for m in matrices %}totals[{{ m }}], {% endfor %}all_squares);
        }
    }
}
