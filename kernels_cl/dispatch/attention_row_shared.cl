{% from "specs/online_softmax.cl" import online_softmax with context %}
{% set vector = "float4" if width == 4 else "float" %}
{% set key_vectors, value_vectors = attention.head_dim // width, attention.value_dim // width %}
{% set parts = [value_vectors, group_size] | min %}
{% set slices, own_vectors = group_size // parts, -(-value_vectors // parts) %}
{{ online_softmax(attention) }}
#define EACH_VECTOR UNROLL for (int c = 0; c < {{ own_vectors }}; c++)
#define COLUMN(c) (part + (c) * {{ parts }})

// A group takes one row, in few registers. Each work-item scores one key at a time; then each of {{ slices }} slices weighs
// its share of those keys, and each work-item of a slice keeps {{ own_vectors * width }} of the sums.
KERNEL {
    local {{ vector }} queries[{{ key_vectors }}], slice_sums[{{ slices }}][{{ own_vectors * parts }}];
    local float scores[{{ group_size }}], slice_largest[{{ slices }}], slice_totals[{{ slices }}];
    const int item = get_local_id(0), keys = {{ size(attention.keys) }}, part = item % {{ parts }}, slice = item / {{ parts }};
    const int batch = get_group_id(0) / {{ size(attention.queries) }}, row = get_group_id(0) % {{ size(attention.queries) }};
    {{ vector }} sums[{{ own_vectors }}];
    float largest = -INFINITY, total = 0;
    EACH_VECTOR sums[c] = 0;
    for (int d = item; d < {{ key_vectors }}; d += {{ group_size }}) queries[d] = query(ARGS, batch, row, d);

    NO_UNROLL for (int start = 0; start < keys; start += {{ group_size }}) {
        barrier(CLK_LOCAL_MEM_FENCE);
        const int at = min(start + item, keys - 1), count = slice < {{ slices }} ? min(keys - start, {{ group_size }}) : 0;
        {{ vector }} products = 0;
        for (int d = 0; d < (int){{ passed(key_vectors) }}; d++) products += queries[d] * key(ARGS, batch, at, d);
        scores[item] = score(ARGS, batch, row, at, {{ "(products.x + products.y) + (products.z + products.w)" if width == 4 else "products" }});
        barrier(CLK_LOCAL_MEM_FENCE);
        float grown = -INFINITY;
        for (int j = slice; j < count; j += {{ slices }}) grown = fmax(grown, scores[j]);
        const float scale = rescale(&largest, grown);
        total *= scale;
        EACH_VECTOR sums[c] *= scale;
        NO_UNROLL for (int j = slice; j < count; j += {{ slices }}) {
            const float weight = WEIGHT(scores[j], largest);
            total += weight;
            EACH_VECTOR sums[c] += weight * value(ARGS, batch, start + j, min(COLUMN(c), {{ value_vectors - 1 }}));
        }
    }

    if (slice < {{ slices }}) {
        if (part == 0) slice_largest[slice] = largest, slice_totals[slice] = total;
        EACH_VECTOR slice_sums[slice][COLUMN(c)] = sums[c];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int column = item; column < {{ value_vectors }}; column += {{ group_size }}) {
        {{ vector }} sum = 0;
        float overall = -INFINITY, total = 0;
        for (int other = 0; other < {{ slices }}; other++) overall = fmax(overall, slice_largest[other]);
        for (int other = 0; other < (int){{ passed(slices) }}; other++) {
            const float scale = WEIGHT(slice_largest[other], overall);
            sum += scale * slice_sums[other][column];
            total += scale * slice_totals[other];
        }
        store(ARGS, batch, row, column, NORMALISED(sum, total));
    }
}
