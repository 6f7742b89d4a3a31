{% extends "dispatch/kv_cache.cl" %}
{% block kernel %}
{% from "codegen/unrolled.cl" import unrolled with context %}
{% set heads, slices = shape.heads, group_size // parts %}
{% set round, head_groups = slices * shape.keys, -(-task.sharers // shape.heads) %}
{% set pitch = parts + 1 - parts % 2 %}
#define EACH_HEAD UNROLL for (int h = 0; h < {{ heads }}; h++)
#define EACH_KEY(count) UNROLL for (int j = 0; j < (count); j++)
#define HEAD(h) (cache_head * {{ task.sharers }} + min(first_head + (h), {{ task.sharers - 1 }}))
#define OWN_KEY (j * {{ slices }} + slice)

// A group takes {{ heads }} heads that share their keys, for one token and one split of the context, {{ round }} keys at a time.
// Each of its {{ slices }} slices has its own keys and softmax, and each work-item of a slice {{ width }} of the channels.
KERNEL {
    local {{ floats }} shared[{{ [-(-round * heads * pitch // width), slices * parts] | max }}];
    local float scores[{{ round * heads }}], slice_totals[{{ slices }}];
    local float *const products = (local float *)shared;
    LIMIT_REGISTERS;
    if (WRITES_PRESENT) {
        extend_cache(ARGS);
        return;
    }
    const int item = get_local_id(0), part = item % {{ parts }}, slice = min(item / {{ parts }}, {{ slices - 1 }});
    const bool has_slice = {{ "item < %d" % (slices * parts) if group_size % parts else "true" }};
    const uint group = get_group_id(0), number = group / {{ head_groups }} / {{ size(splits) }};
    const int first_head = group % {{ head_groups }} * {{ heads }}, split = group / {{ head_groups }} % {{ size(splits) }};
    const int cache_head = number % {{ task.cache_heads }}, row = number / {{ task.cache_heads }};
    const int token = row % {{ size(task.tokens) }}, batch = row / {{ size(task.tokens) }};
    const int cached = cached_positions(ARGS, batch), visible_end = VISIBLE_END(batch, token), visible_start = VISIBLE_START(visible_end);
    const int share = (visible_end - visible_start + {{ size(splits) }} - 1) / {{ size(splits) }};
    const int start = visible_start + split * share, end = min(start + share, visible_end);

    {{ floats }} queries[{{ heads }}], sums[{{ heads }}];
    float largest[{{ heads }}], totals[{{ heads }}];
    EACH_HEAD queries[h] = query(ARGS, batch, HEAD(h), token, part), sums[h] = 0, largest[h] = -INFINITY, totals[h] = 0;

{% macro walk(source, origin, begin, stop, count) %}
    NO_UNROLL for (int first = {{ begin }}; first < {{ stop }}; first += {{ slices * count }}) {
        // Keys past the end repeat the last one. With no test around them, all these loads are under way together.
        {{ floats }} keys[{{ count }}], values[{{ count }}];
        EACH_KEY({{ count }}) {
            const int position = min(first + OWN_KEY, {{ stop }} - 1) - {{ origin }};
            keys[j] = {{ source }}_key(ARGS, batch, cache_head, position, part);
            values[j] = {{ source }}_value(ARGS, batch, cache_head, position, part);
        }
        if (has_slice) EACH_KEY({{ count }}) EACH_HEAD products[(OWN_KEY * {{ heads }} + h) * {{ pitch }} + part] = lane_sum(keys[j] * queries[h]);
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int i = item; i < {{ slices * count * heads }}; i += {{ group_size }}) {
            float product = 0;
            UNROLL for (int other = 0; other < {{ parts }}; other++) product += products[i * {{ pitch }} + other];
            const int position = first + i / {{ heads }};
            scores[i] = position < {{ stop }} ? score(ARGS, batch, HEAD(i % {{ heads }}), token, position, product) : -INFINITY;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
{% call unrolled("h", heads) %}
            float own[{{ count }}], grown = -INFINITY;
            EACH_KEY({{ count }}) grown = fmax(grown, own[j] = scores[OWN_KEY * {{ heads }} + h]);
            const float scale = rescale(largest + h, grown);
            sums[h] *= scale, totals[h] *= scale;
            EACH_KEY({{ count }}) {
                const float weight = WEIGHT(own[j], largest[h]);
                totals[h] += weight;
                if (first + OWN_KEY < {{ stop }}) sums[h] += weight * values[j];
            }
{% endcall %}
    }
{% endmacro %}
{{ walk("new", "cached", "max(start, cached)", "end", 1) }}
{{ walk("past", 0, "start", "min(end, cached)", shape.keys) }}
    // The slices bring their sums to one scale, and add them.
    barrier(CLK_LOCAL_MEM_FENCE);
    if (has_slice && part == 0) EACH_HEAD scores[slice * {{ heads }} + h] = largest[h];
{% call unrolled("h", heads) %}
        barrier(CLK_LOCAL_MEM_FENCE);
        float overall = -INFINITY;
        UNROLL for (int other = 0; other < {{ slices }}; other++) overall = fmax(overall, scores[other * {{ heads }} + h]);
        const float scale = WEIGHT(largest[h], overall);
        if (has_slice) shared[item] = sums[h] * scale;
        if (has_slice && part == 0) slice_totals[slice] = totals[h] * scale;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int channel = item; channel < {{ task.channels }} && first_head + h < {{ task.sharers }}; channel += {{ group_size }}) {
            float sum = 0, total = 0;
            UNROLL for (int other = 0; other < {{ slices }}; other++) sum += products[other * {{ task.channels }} + channel], total += slice_totals[other];
{% if partial %}
            if ({{ size(splits) }} > 1) {
                global float *result = {{ buffer(partial, true) }} + ((row * {{ task.heads }} + HEAD(h)) * {{ size(splits) }} + split) * {{ task.channels + 2 }};
                result[2 + channel] = sum;
                if (channel == 0) result[0] = overall, result[1] = total;
                continue;
            }
{% endif %}
            total += WEIGHT(sink(ARGS, HEAD(h)), overall);
            store(ARGS, batch, HEAD(h), token, channel, NORMALISED(sum, total));
        }
{% endcall %}
}
{% endblock %}
