{% if profile.is_cpu %}
// A work-item makes all the updates of a block of lines, in order.
KERNEL {
    const int first = get_group_id(0) * {{ block }}, end = min(first + {{ block }}, {{ size(lines) }});
    for (int turn = 0; turn < {{ size(turns) }}; turn++)
        for (int line = first; line < end; line++) apply(ARGS, turn, line);
}
{% else %}
// {{ owners }} work-items share a line. Each goes through all of its updates, and applies those whose index it owns.
KERNEL {
    const int line = get_global_id(0) % {{ size(lines) }}, owner = get_global_id(0) / {{ size(lines) }};
    for (int turn = 0; turn < {{ size(turns) }}; turn++)
        if ((uint)index_of(ARGS, turn, line) % {{ owners }} == owner) apply(ARGS, turn, line);
}
{% endif %}
