{% extends "dispatch/kv_cache.cl" %}
{% block kernel %}
#define KEY_TIMES_QUERY(key, at) UNROLL for (int p = 0; p < {{ parts }}; p++) products += key(ARGS, batch, cache_head, at, p) * queries[p]
#define VALUE(at, part) (at < cached ? past_value(ARGS, batch, cache_head, at, part) : new_value(ARGS, batch, cache_head, at - cached, part))

// A work-item attends for one head of one token.
KERNEL {
    if (WRITES_PRESENT) {
        extend_cache(ARGS);
        return;
    }
    const int group = get_group_id(0), head = group % {{ task.heads }}, cache_head = head / {{ task.sharers }};
    const int token = group / {{ task.heads }} % {{ size(task.tokens) }}, batch = group / {{ task.heads }} / {{ size(task.tokens) }};
    const int cached = cached_positions(ARGS, batch), end = VISIBLE_END(batch, token);
    float largest = -INFINITY, total = 0;
    {{ floats }} queries[{{ parts }}], sums[{{ parts }}];
    for (int part = 0; part < {{ parts }}; part++) {
        queries[part] = query(ARGS, batch, head, token, part);
        sums[part] = 0;
    }
    for (int position = VISIBLE_START(end); position < end; position++) {
        {{ floats }} products = 0;
        if (position < cached) KEY_TIMES_QUERY(past_key, position);
        else KEY_TIMES_QUERY(new_key, position - cached);
        const float own = score(ARGS, batch, head, token, position, lane_sum(products));
        ADD_KEY(largest, total, sums, {{ parts }}, own, VALUE(position, i))
    }
    total += WEIGHT(sink(ARGS, head), largest);
    for (int part = 0; part < {{ parts }}; part++) store(ARGS, batch, head, token, part, NORMALISED(sums[part], total));
}
{% endblock %}
