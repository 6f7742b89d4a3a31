{# Writes a loop out. Some compilers unroll a long body only after they have put its arrays in scratch memory. #}
{% macro unrolled(name, count) %}
{% for number in range(count) %}
    { const int {{ name }} = {{ number }}; {{ caller() | trim }} }
{% endfor %}
{% endmacro %}
{% macro each_acc(rows, column_quads) %}
{% for c in range(column_quads) %}
{% for r in range(rows) %}
    { const int r = {{ r }}, c = {{ c }}; {{ caller() | trim }} }
{% endfor %}
{% endfor %}
{% endmacro %}
