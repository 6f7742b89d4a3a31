{# What the decoding kernels share. Their first `readers` groups attend, and never read the present. The others write it. #}
{% from "specs/online_softmax.cl" import online_softmax with context %}
{% set floats = "float" ~ (width if width > 1 else "") %}
{{ online_softmax() }}
#define WRITES_PRESENT (get_group_id(0) >= {{ size(readers) }})
#define VISIBLE_END(batch, token) min((int)cached_positions(ARGS, batch) + (token) + 1, (int)visible_positions(ARGS, batch))
#define VISIBLE_START(end) {{ "max((end) - %d, 0)" % task.window if task.window > 0 else 0 }}

INLINE float lane_sum({{ floats }} x) {
    return {% for lane in range(width) %}{{ " + " if lane }}x{{ ".s%x" % lane if width > 1 }}{% endfor %};
}

// Writes a share of the present: the past, the new tokens, then zeros. In place, only the new tokens are written.
INLINE void extend_cache(PARAMS) {
    const bool in_place = {{ "true" if pasts else "false" }}{% for past, present in pasts %} && {{ buffer(past) }} == {{ buffer(present) }}{% endfor %};
    const uint span = in_place ? {{ size(task.tokens) }} : {{ size(task.capacity) }}, vectors = {{ size(task.batch * task.cache_heads * parts) }} * span;
    const uint share = (vectors / {{ size(writers) }} / {{ group_size }} + 1) * {{ group_size }}, first = (get_group_id(0) - {{ size(readers) }}) * share;
    for (uint at = first + get_local_id(0); at < min(first + share, vectors); at += {{ group_size }}) {
        const int part = at % {{ parts }}, row = at / {{ parts }} / span;
        const int head = row % {{ task.cache_heads }}, batch = row / {{ task.cache_heads }}, cached = cached_positions(ARGS, batch);
        const int position = at / {{ parts }} % span + (in_place ? cached : 0);
        const int source = position + dropped_positions(ARGS, batch), token = source - cached;
        {{ floats }} key = 0, value = 0;
        if (token >= 0 && token < {{ size(task.tokens) }} && position < {{ size(task.capacity) }} && is_sound(ARGS, batch)) {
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

{% block kernel %}{% endblock %}
