// Copies its arguments to the table of sizes that a later kernel reads.
KERNEL {
    global long *to = {{ buffer(table, written=True) }} + {{ start }};
{% for value in values %}
    to[{{ loop.index0 }}] = {{ value }};
{% endfor %}
}
