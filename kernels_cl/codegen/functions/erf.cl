#ifndef HAS_ERF_{{ type }}
#define HAS_ERF_{{ type }}
INLINE {{ type }} erf_{{ type }}({{ type }} x) {
{% if not profile.is_cpu or "double" in type %}
    return erf(x);
{% else %}
    // Minimax polynomials: of erf(x) / x - 1 below 1, and of 1 - erf(x) from there to 4, where erf rounds to 1.
    const uint{{ width }} sign = as_uint{{ width }}(x) & 0x80000000u;
    const {{ type }} size = as_{{ type }}(as_uint{{ width }}(x) ^ sign);
    const {{ type }} square = x * x, centred = (size > 4 ? ({{ type }})(4) : size) - 2.5f;
    {{ type }} near = 7.853774150e-5f, far = -8.961362141e-7f;
{% for coefficient in "-8.010169258e-4 5.188324954e-3 -2.685381100e-2 1.128358543e-1 -3.761262596e-1
    1.283791661e-1".split() %}
    near = near * square + {{ coefficient }}f;
{% endfor %}
{% for coefficient in "-5.092822448e-7 1.576800059e-5 -1.768206857e-5 -8.125662862e-5 2.703989740e-4 -2.584806934e-4
    -5.600652657e-4 2.797348890e-3 -6.109302398e-3 8.622685447e-3 -8.351716213e-3 5.445676390e-3 -2.178188879e-3
    4.069526622e-4".split() %}
    far = far * centred + {{ coefficient }}f;
{% endfor %}
    return size < 1 ? near * x + x : as_{{ type }}(as_uint{{ width }}(1 - far) | sign);
{% endif %}
}
#endif
