{% from "specs/online_softmax.cl" import online_softmax with context %}
{% set vector = "float4" if width == 4 else "float" %}
{% set key_vectors, value_vectors = attention.head_dim // width, attention.value_dim // width %}
{% set slab = [(local_floats // group_size - 3) // width, value_vectors] | min %}
{{ online_softmax(attention) }}
// A group takes one row, and each work-item its share of the keys.
KERNEL {
    local {{ vector }} shared[{{ slab }}][{{ group_size + 1 }}];
    local float all_largest[{{ group_size }}], all_totals[{{ group_size }}];
    const int item = get_local_id(0), keys = {{ size(attention.keys) }};
    const int batch = get_group_id(0) / {{ size(attention.queries) }}, row = get_group_id(0) % {{ size(attention.queries) }};
    {{ vector }} queries[{{ key_vectors }}], sums[{{ value_vectors }}];
    float largest = -INFINITY, total = 0;
    UNROLL for (int d = 0; d < {{ key_vectors }}; d++) queries[d] = query(ARGS, batch, row, d);
    UNROLL for (int c = 0; c < {{ value_vectors }}; c++) sums[c] = 0;

    NO_UNROLL for (int at = item; at < keys; at += {{ group_size }}) {
        {{ vector }} products = 0;
        UNROLL for (int d = 0; d < {{ key_vectors }}; d++) products += queries[d] * key(ARGS, batch, at, d);
        const float own = score(ARGS, batch, row, at, {{ "(products.x + products.y) + (products.z + products.w)" if width == 4 else "products" }});
        ADD_KEY(largest, total, sums, {{ value_vectors }}, own, value(ARGS, batch, at, i))
    }

    // The items bring their sums to one scale, and add them a slab of columns at a time.
    all_largest[item] = largest;
    barrier(CLK_LOCAL_MEM_FENCE);
    float overall = -INFINITY;
    for (int other = 0; other < {{ group_size }}; other++) overall = fmax(overall, all_largest[other]);
    const float scale = WEIGHT(largest, overall);
    all_totals[item] = total * scale;
{% for start in range(0, value_vectors, slab) %}
{% set count = [slab, value_vectors - start] | min %}
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int c = 0; c < {{ count }}; c++) shared[c][item] = scale * sums[{{ start }} + c];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int c = item; c < {{ count }}; c += {{ group_size }}) {
        {{ vector }} sum = 0;
        float total = 0;
        for (int other = 0; other < {{ group_size }}; other++) {
            sum += shared[c][other];
            total += all_totals[other];
        }
        store(ARGS, batch, row, {{ start }} + c, NORMALISED(sum, total));
    }
{% endfor %}
}
