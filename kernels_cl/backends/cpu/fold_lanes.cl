{# From the vector `<name><lanes>` to the scalar `<name>1`, by halves. `combine` has a %s for each half. #}
{% macro fold_lanes(name, lanes, combine) %}
{% for half in [8, 4, 2, 1] if half < lanes %}
const float{{ half if half > 1 }} {{ name }}{{ half }} = {{ combine % (name ~ (2 * half) ~ ".lo", name ~ (2 * half) ~ ".hi") }};
{% endfor %}
{% endmacro %}
