{% if not profile.is_cpu or "double" in type %}
INLINE {{ type }} tanh_{{ type }}({{ type }} x) { return tanh(x); }
{% else %}
{% include "codegen/functions/exp.cl" %}

INLINE {{ type }} tanh_{{ type }}({{ type }} x) {
    // Near zero the quotient would cancel, so a minimax polynomial takes over.
    const uint{{ width }} sign = as_uint{{ width }}(x) & 0x80000000u;
    const {{ type }} size = as_{{ type }}(as_uint{{ width }}(x) ^ sign), square = x * x;
    {{ type }} near = -5.704909097e-3f;
{% for coefficient in ["2.063902095e-2f", "-5.373969674e-2f", "1.333144158e-1f", "-3.333328068e-1f"] %}
    near = near * square + {{ coefficient }};
{% endfor %}
    const {{ type }} result = size < 0.625f ? near * square * size + size : 1 - 2 / (exp_{{ type }}(2 * size) + 1);
    return as_{{ type }}(as_uint{{ width }}(result) | sign);
}
{% endif %}
