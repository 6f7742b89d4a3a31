{% include "backends/nvidia/shuffle.cl" %}
#define EACH_QUAD for (int i = 0, quad = get_local_id(0); i < {{ -(-row_quads // group_size) }}; i++, quad += {{ group_size }}) \
    if ({{ "quad < %d" % row_quads if row_quads % group_size else "true" }})
typedef struct { uint4 halves[{{ row_quads // 2 }}]; float warp_squares[{{ group_size // 32 }}]; } StagedRow;

// The group normalises a row, and leaves it in local memory as halves, in the order that the weights need.
INLINE void stage_row(PARAMS, int row, local StagedRow *staged, local Fragment *exchange, Progress progress) {
{% if has_norm %}
    float4 values[{{ -(-row_quads // group_size) }}], squares = 0;
    UNROLL EACH_QUAD values[i] = gain(ARGS, quad);
    AWAIT;
    UNROLL EACH_QUAD {
        const float4 x = left(ARGS, row, quad);
        squares += x * x;
        values[i] *= x;
    }
    float total = (squares.x + squares.y) + (squares.z + squares.w);
    UNROLL for (int distance = 16; distance > 0; distance /= 2) total += neighbour(exchange, total, distance);
    if (get_local_id(0) % 32 == 0) staged->warp_squares[get_local_id(0) / 32] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    total = 0;
    UNROLL for (int warp = 0; warp < {{ group_size // 32 }}; warp++) total += staged->warp_squares[warp];
    const float factor = inverse(ARGS, total);
{% else %}
    AWAIT;
{% endif %}
    UNROLL EACH_QUAD {
        const float4 x = {{ "values[i] * factor" if has_norm else "left(ARGS, row, quad)" }};
{% for lane in range(4) %}
        vstore_half_rte(x.s{{ lane }}, slot(ARGS, 4 * quad + {{ lane }}), (local half *)staged->halves);
{% endfor %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
