{% macro run(phases) %}
{% for name, items in phases %}
    for (int item = get_local_id(0); item < {{ size(items) }}; item += {{ group_size }}) {{ name }}(ARGS, iteration, item);
    barrier(CLK_GLOBAL_MEM_FENCE);
{% endfor %}
{% endmacro %}
// One work-group runs many iterations of a loop. Each phase sees what those before it have stored.
KERNEL {
    int iteration = 0;
{{ run(before) }}
    for (; iteration < {{ size(iterations) }} && goes_on(ARGS); iteration++) {
{{ run(body) | indent(4, true) }}
    }
{{ run(after) }}
}
