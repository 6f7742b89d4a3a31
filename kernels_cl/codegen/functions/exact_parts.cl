{# What log_exactly and pow_exactly know of their type. #}
{% set is_double = "double" in type %}
{% set T, f = type, "" if is_double else "f" %}
{% set I, digits, bias = ("long", 52, 1023) if is_double else ("int" ~ width, 23, 127) %}
{% set ln2, ln2_low = ("0x1.62e42feep-1", "1.9082149292705877e-10") if is_double else ("0x1.62e4p-1f", "1.4286068e-6f") %}
