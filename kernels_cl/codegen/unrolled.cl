{# Loops that are written out for compilers that unroll a long body only after they have put its arrays in scratch memory. #}
{% macro unrolled(name, count) %}
{% if profile.avoids_addresses %}
{% for number in range(count) %}
    { const int {{ name }} = {{ number }}; {{ caller() | trim }} }
{% endfor %}
{% else %}
    UNROLL for (int {{ name }} = 0; {{ name }} < {{ count }}; {{ name }}++) {
        {{ caller() | trim }}
    }
{% endif %}
{% endmacro %}
{% macro each_acc(rows, column_quads) %}
{% set body = caller() %}
{% call unrolled("c", column_quads) %}{% call unrolled("r", rows) %}{{ body }}{% endcall %}{% endcall %}
{% endmacro %}
