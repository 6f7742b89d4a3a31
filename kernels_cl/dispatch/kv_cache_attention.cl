{% from "specs/online_softmax.cl" import online_softmax with context %}
{% set floats = "float" ~ (width if width > 1 else "") %}
{% set slices = group_size // parts %}
{{ online_softmax() }}
INLINE float lane_sum({{ floats }} x) {
    return {% for lane in range(width) %}{{ " + " if lane }}x{{ ".s%x" % lane if width > 1 }}{% endfor %};
}

// Writes a share of the present: the past, the new tokens, then zeros. In place, only the new tokens are written.
INLINE void extend_cache(PARAMS, int first) {
    const bool in_place = {{ "true" if pasts else "false" }}{% for past, present in pasts %} && {{ buffer(past) }} == {{ buffer(present) }}{% endfor %};
    for (int at = first + get_local_id(0); at < min(first + {{ share }}, {{ size(copied) }}); at += {{ group_size }}) {
        const int part = at % {{ parts }}, position = at / {{ parts }} % {{ size(task.capacity) }};
        const int row = at / {{ parts }} / {{ size(task.capacity) }};
        const int head = row % {{ task.cache_heads }}, batch = row / {{ task.cache_heads }};
        const int source = position + dropped_positions(ARGS, batch), token = source - cached_positions(ARGS, batch);
        {{ floats }} key = 0, value = 0;
        if (token >= 0 && token < {{ size(task.tokens) }} && is_sound(ARGS, batch)) {
            key = new_key(ARGS, batch, head, token, part);
            value = new_value(ARGS, batch, head, token, part);
        } else if (in_place) {
            continue;
        } else if (token < 0) {
            key = past_key(ARGS, batch, head, source, part);
            value = past_value(ARGS, batch, head, source, part);
        }
        store_key(ARGS, batch, head, position, part, key);
        store_value(ARGS, batch, head, position, part, value);
    }
}

#define KEY_TIMES_QUERY(key, at) UNROLL for (int p = 0; p < {{ parts }}; p++) products += key(ARGS, batch, cache_head, at, p) * queries[p]
#define VALUE(at, part) (at < cached ? past_value(ARGS, batch, cache_head, at, part) : new_value(ARGS, batch, cache_head, at - cached, part))

// A group attends for one head of one token, and never reads the present. The groups after those write it.
KERNEL {
    const int group = get_group_id(0), item = get_local_id(0);
{% if not profile.is_cpu %}
    local {{ floats }} queries[{{ parts }}], sums[{{ slices }}][{{ parts }}];
    local float scores[{{ group_size }}], largests[{{ slices }}], totals[{{ slices }}];
{% endif %}
    if (group >= {{ size(rows) }}) {
        extend_cache(ARGS, (group - {{ size(rows) }}) * {{ share }});
        return;
    }
    const int head = group % {{ task.heads }}, cache_head = head / {{ task.heads // task.cache_heads }};
    const int token = group / {{ task.heads }} % {{ size(task.tokens) }}, batch = group / {{ task.heads }} / {{ size(task.tokens) }};
    const int cached = cached_positions(ARGS, batch);
    const int end = min(cached + token + 1, (int)visible_positions(ARGS, batch));
    const int start = {{ "max(end - %d, 0)" % task.window if task.window > 0 else 0 }};
    float largest = -INFINITY, total = 0;
{% if profile.is_cpu %}
    {{ floats }} queries[{{ parts }}], sums[{{ parts }}];
    for (int part = 0; part < {{ parts }}; part++) {
        queries[part] = query(ARGS, batch, head, token, part);
        sums[part] = 0;
    }
    for (int position = start; position < end; position++) {
        {{ floats }} products = 0;
        if (position < cached) KEY_TIMES_QUERY(past_key, position);
        else KEY_TIMES_QUERY(new_key, position - cached);
        const float own = score(ARGS, batch, head, token, position, lane_sum(products));
        ADD_KEY(largest, total, sums, {{ parts }}, own, VALUE(position, i))
    }
    total += WEIGHT(sink(ARGS, head), largest);
    for (int part = 0; part < {{ parts }}; part++) store(ARGS, batch, head, token, part, NORMALISED(sums[part], total));
{% else %}
{% set turns = group_size // slices %}
    // Each work-item scores one key of a chunk. Then each slice of the group weighs its share of the chunk's values.
    const int part = item % {{ parts }}, slice = item / {{ parts }};
    if (slice == 0) queries[part] = query(ARGS, batch, head, token, part);
    {{ floats }} sum = 0;
    for (int first = start; first < end; first += {{ slices * turns }}) {
        barrier(CLK_LOCAL_MEM_FENCE);
        const int position = first + item;
        float own = -INFINITY;
        if (position < end) {
            {{ floats }} products = 0;
            if (position < cached) KEY_TIMES_QUERY(past_key, position);
            else KEY_TIMES_QUERY(new_key, position - cached);
            own = score(ARGS, batch, head, token, position, lane_sum(products));
        }
        scores[item] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (slice < {{ slices }}) {
            float grown = largest;
            UNROLL for (int turn = 0; turn < {{ turns }}; turn++) grown = fmax(grown, scores[turn * {{ slices }} + slice]);
            const float decay = rescale(&largest, grown);
            sum *= decay;
            total *= decay;
            {{ floats }} values[{{ turns }}];
            UNROLL for (int turn = 0; turn < {{ turns }}; turn++) {
                const int at = min(first + turn * {{ slices }} + slice, end - 1);
                values[turn] = VALUE(at, part);
            }
            UNROLL for (int turn = 0; turn < {{ turns }}; turn++) {
                const float weight = WEIGHT(scores[turn * {{ slices }} + slice], largest);
                total += weight;
                sum += weight * values[turn];
            }
        }
    }
    if (slice < {{ slices }}) {
        sums[slice][part] = sum;
        if (part == 0) largests[slice] = largest, totals[slice] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0) {
        for (int other = 1; other < {{ slices }}; other++) largest = fmax(largest, largests[other]);
        sum = 0;
        total = WEIGHT(sink(ARGS, head), largest);
        for (int other = 0; other < {{ slices }}; other++) {
            const float weight = WEIGHT(largests[other], largest);
            total += weight * totals[other];
            sum += weight * sums[other][part];
        }
        store(ARGS, batch, head, token, part, NORMALISED(sum, total));
    }
{% endif %}
}
