// A work-item takes several short lines, or a piece of a long one. What depends only on the line is computed once.
KERNEL {
    const uint group = get_group_id(0), pieces = {{ size(pieces) }};
    const int first_line = group / pieces * {{ size(lines_per_group) }};
    const int end_line = first_line + min({{ size(lines_per_group) }}, {{ size(lines) }} - first_line);
    const int start = group % pieces * {{ chunk }}, end = min(start + {{ chunk }}, {{ size(length) }});
    for (int line = first_line; line < end_line; line++) {
{% if whole %}
        NO_UNROLL for (int item = start / {{ whole }}; item < end / {{ whole }}; item++) compute_whole(ARGS, line, item);
        NO_UNROLL for (int item = end / {{ whole }} * {{ whole // width }}; item < end / {{ width }}; item++) compute(ARGS, line, item);
{% else %}
        {{ "NO_UNROLL " if width > 1 }}for (int item = start / {{ width }}; item < end / {{ width }}; item++) compute(ARGS, line, item);
{% endif %}
    }
}
