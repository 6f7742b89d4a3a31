// Each work-item computes {{ chunk }} neighbouring vectors.
KERNEL {
    const int first = get_global_id(0) * {{ chunk }};
{% if chunk == 1 %}
    if (first < {{ size(items) }}) compute(ARGS, first);
{% else %}
    const int last = min(first + {{ chunk }}, {{ size(items) }});
    for (int item = first; item < last; item++) compute(ARGS, item);
{% endif %}
}
