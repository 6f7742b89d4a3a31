{% if profile.is_cpu %}
{% include "codegen/functions/erf.cl" %}

#define erf_plus_one_{{ type }}(x) (erf_{{ type }}(x) + 1)
{% else %}
INLINE {{ type }} erf_plus_one_{{ type }}({{ type }} x) {
    // A minimax polynomial for log2(1 - erf |x|), weighted so that the result is within 2e-8. It falls for ever.
    const {{ type }} size = fabs(x);
    {{ type }} power = -4.535825026e-5f;
{% for coefficient in "4.455048030e-4 -1.489432524e-3 -7.746442824e-4 2.825369356e-2 -1.484816206e-1 -9.184163921e-1
    -1.627908593".split() %}
    power = {{ "fma" if profile.info.has_fma else "mad" }}(power, size, ({{ type }})({{ coefficient }}f));
{% endfor %}
    const {{ type }} rest = exp2(power * size);
    return x < 0 ? rest : 2 - rest;
}
{% endif %}
