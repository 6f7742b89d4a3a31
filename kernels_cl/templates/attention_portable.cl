{% set vector = "float4" if width == 4 else "float" %}
{% set parts = [".x", ".y", ".z", ".w"] if width == 4 else [""] %}
{% set depth, columns = attention.depth, attention.columns %}
// A work-item holds one row, and walks over its share of the keys {{ run }} at a time.
// It keeps the largest score so far, and scales what it has summed whenever that grows.
{% set slab = [(local_floats // group_size - 3) // width, columns // width] | min %}
{% set key_vectors, value_vectors = depth // width, columns // width %}
KERNEL {
    local {{ vector }} shared[{{ [staged * (key_vectors + value_vectors), slab * (group_size + 1)] | max }}];
    const int item = get_local_id(0), team = item / {{ rows }};
    const int batch = get_group_id(0) / {{ size(blocks) }};
    const int wanted = get_group_id(0) % {{ size(blocks) }} * {{ rows }} + item % {{ rows }};
    const int row = min(wanted, {{ size(attention.rows) }} - 1), keys = {{ size(attention.keys) }};
    float queries[{{ depth }}], sums[{{ columns }}], largest = -INFINITY, total = 0;
    UNROLL for (int d = 0; d < {{ depth // width }}; d++) {
        const {{ vector }} part = query(ARGS, batch, row, d);
{% for part in parts %}
        queries[{{ width }} * d + {{ loop.index0 }}] = part{{ part }};
{% endfor %}
    }
    UNROLL for (int c = 0; c < {{ columns }}; c++) sums[c] = 0;

{% if staged %}
    // All rows need the same keys and values, so the group fetches {{ staged }} of them at a time.
    NO_UNROLL for (int start = 0; start < keys; start += {{ staged }}) {
        barrier(CLK_LOCAL_MEM_FENCE);
{% for name, count, offset in [("key", key_vectors, 0), ("value", value_vectors, staged * key_vectors)] %}
        _Pragma("unroll 4") for (int at = item; at < {{ staged * count }}; at += {{ group_size }}) {
            const {{ vector }} part = {{ name }}(ARGS, batch, min(start + at / {{ count }}, keys - 1), at % {{ count }});
            shared[{{ offset }} + at] = start + at / {{ count }} < keys ? part : 0;
        }
{% endfor %}
        barrier(CLK_LOCAL_MEM_FENCE);
#define KEY(j, d) shared[(first - start + j) * {{ key_vectors }} + d]
#define VALUE(j, c) shared[{{ staged * key_vectors }} + (first - start + j) * {{ value_vectors }} + c]
        const int stop = min(start + {{ staged }}, keys);
{% else %}
    {
        const int start = 0, stop = keys;
#define KEY(j, d) key(ARGS, batch, first, d)
#define VALUE(j, c) value(ARGS, batch, first, c)
{% endif %}
        NO_UNROLL for (int first = start + team * {{ run }}; first < stop; first += {{ teams * run }}) {
            float scores[{{ run }}], grown = largest;
            UNROLL for (int j = 0; j < {{ run }}; j++) scores[j] = 0;
            UNROLL for (int d = 0; d < {{ depth // width }}; d++)
                UNROLL for (int j = 0; j < {{ run }}; j++) {
                    const {{ vector }} part = KEY(j, d);
{% for part in parts %}
                    scores[j] += queries[{{ width }} * d + {{ loop.index0 }}] * part{{ part }};
{% endfor %}
                }
            UNROLL for (int j = 0; j < {{ run }}; j++) {
                const float own = score(ARGS, batch, row, min(first + j, keys - 1), scores[j]);
                scores[j] = first + j < keys ? own : -INFINITY;
                grown = fmax(grown, scores[j]);
            }
            const float shift = grown == -INFINITY ? 0 : grown, scale = exp(largest - shift);
            largest = grown;
            total *= scale;
            UNROLL for (int j = 0; j < {{ run }}; j++) total += scores[j] = exp(scores[j] - shift);
            UNROLL for (int c = 0; c < {{ columns // width }}; c++) {
                float sum[{{ width }}];
                UNROLL for (int i = 0; i < {{ width }}; i++) sum[i] = sums[{{ width }} * c + i] * scale;
                UNROLL for (int j = 0; j < {{ run }}; j++) {
                    const {{ vector }} part = VALUE(j, c);
{% for part in parts %}
                    sum[{{ loop.index0 }}] += scores[j] * part{{ part }};
{% endfor %}
                }
                UNROLL for (int i = 0; i < {{ width }}; i++) sums[{{ width }} * c + i] = sum[i];
            }
        }
    }

#define NORMALISED(sum, total) ({{ "!(total > 0)" if attention.zero_if_undefined else "keys == 0" }} ? 0 : (sum) / (total))
    // The teams of a row bring their sums to one scale, and add them a slab of columns at a time.
    local float all_largest[{{ group_size }}], all_totals[{{ group_size }}];
    const int seat = item % {{ rows }};
    all_largest[item] = largest;
    barrier(CLK_LOCAL_MEM_FENCE);
    float overall = -INFINITY;
    for (int other = 0; other < {{ teams }}; other++) overall = fmax(overall, all_largest[other * {{ rows }} + seat]);
    const float scale = exp(largest - (overall == -INFINITY ? 0 : overall));
    all_totals[item] = total * scale;
{% for start in range(0, columns // width, slab) %}
{% set count = [slab, columns // width - start] | min %}
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int c = 0; c < {{ count }}; c++)
        shared[c * {{ group_size + 1 }} + item] = scale * ({{ vector }})({% for part in parts %}sums[{{ width }} * ({{ start }} + c) + {{ loop.index0 }}]{{ ", " if not loop.last }}{% endfor %});
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int c = team; c < {{ count }} && wanted == row; c += {{ teams }}) {
        {{ vector }} sum = 0;
        float total = 0;
        for (int other = 0; other < {{ teams }}; other++) {
            sum += shared[c * {{ group_size + 1 }} + other * {{ rows }} + seat];
            total += all_totals[other * {{ rows }} + seat];
        }
        store(ARGS, batch, row, {{ start }} + c, NORMALISED(sum, total));
    }
{% endfor %}
}
