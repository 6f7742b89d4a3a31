#ifndef HAS_EXP_{{ type }}
#define HAS_EXP_{{ type }}
INLINE {{ type }} exp_{{ type }}({{ type }} x) {
{% if not profile.is_cpu or "double" in type %}
    return exp(x);
{% else %}
    // e^x = 2^n e^r. Adding 1.5 * 2^23 rounds n, and leaves it in the low bits.
    const {{ type }} held = x < -104 ? ({{ type }})(0) : x > 89 ? ({{ type }})(89) : x;
    const {{ type }} shifted = held * M_LOG2E_F + 0x1.8p23f, n = shifted - 0x1.8p23f;
    const {{ type }} r = held - n * 0.693359375f + n * 2.12194440e-4f;
    {{ type }} p = 1.381457434e-3f;
{% for coefficient in ["8.368739858e-3f", "4.166838899e-2f", "1.666652113e-1f", "4.999999404e-1f", "1", "1"] %}
    p = p * r + {{ coefficient }};
{% endfor %}
    // 2^n may not be a float, but its two halves are.
    const uint{{ width }} biased = as_uint{{ width }}(shifted) - (0x4b400000u - 254u), part = biased >> 1;
    return x < -104 ? ({{ type }})(0) : p * as_{{ type }}(part << 23) * as_{{ type }}((biased - part) << 23);
{% endif %}
}
#endif
