{% set floats, per_word, tile_columns = "float%d" % width, 32 // product.weights.bits, across * width %}
// A field below the bits of 2^23 is that float plus the field, which saves a slow conversion.
#define FIELD(word, number) as_{{ floats }}((word) >> {{ product.weights.bits }} * (number) & {{ 2 ** product.weights.bits - 1 }}u | 0x4b000000u)

// The products of {{ width }} columns with {{ unit_size }} neighbouring values of a row.
INLINE {{ floats }} unit_sum(PARAMS, int row, int tile, int unit, int part, float4 *squares) {
    const {{ floats }} zero = zeros(ARGS, tile, unit, part);
    {{ floats }} sums[2] = {0, 0};
    UNROLL for (int w = 0; w < {{ unit_size // per_word }}; w++) {
        const uint{{ width }} word = words(ARGS, tile, unit * {{ unit_size // per_word }} + w, part);
        UNROLL for (int quad = 0; quad < {{ per_word // 4 }}; quad++) {
            const int at = unit * {{ unit_size // 4 }} + w * {{ per_word // 4 }} + quad;
            float4 x = left(ARGS, row, at);
{% if product.norm %}
            *squares += x * x;
            x *= gain(ARGS, at);
{% endif %}
{% for lane in range(4) %}
            sums[{{ lane % 2 }}] += x.s{{ lane }} * (FIELD(word, 4 * quad + {{ lane }}) - {{ "(0x1p23f + zero)" if whole_zeros else "0x1p23f - zero" }});
{% endfor %}
        }
    }
    return (sums[0] + sums[1]) * scales(ARGS, tile, unit, part);
}

// {{ team }} work-items share the length of a row, and {{ across }} of them the {{ tile_columns }} columns of a tile.
KERNEL {
    const int item = get_local_id(0), row = get_group_id(0) % {{ size(product.rows) }};
    const int first_tile = get_group_id(0) / {{ size(product.rows) }} * {{ tiles_per_group }};
    {{ "local " if team > 1 }}{{ floats }} partial[{{ group_size }}];
    {{ "local " if team > 1 }}float partial_squares[{{ group_size }}];
{% if tiles_per_group > 1 %}
    for (int tile = first_tile; tile < min(first_tile + {{ tiles_per_group }}, {{ tiles }}); tile++) {
{% else %}
    {
        const int tile = first_tile;
{% endif %}
        {{ floats }} sum = 0;
        float4 squares = 0;
        for (int unit = item / {{ across }}; unit < {{ units }}; unit += {{ team }}) sum += unit_sum(ARGS, row, tile, unit, item % {{ across }}, &squares);
        partial[item] = sum;
        partial_squares[item] = squares.x + squares.y + squares.z + squares.w;
{% if team > 1 %}
        barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
        for (int place = item; place < min({{ tile_columns }}, {{ product.columns }} - tile * {{ tile_columns }}); place += {{ group_size }}) {
            float total = 0, all_squares = 0;
            UNROLL for (int member = 0; member < {{ team }}; member++) {
                total += (({{ "local " if team > 1 }}const float *)partial)[member * {{ tile_columns }} + place];
                all_squares += partial_squares[member * {{ across }}];
            }
            store(ARGS, row, tile * {{ tile_columns }} + place, total, all_squares);
        }
    }
}
