{% from "codegen/functions/exact_parts.cl" import is_double, T, f, I, digits, bias, ln2, ln2_low with context %}
{% set third, third_low = (1 / 3, "1.850371707708594e-17") if is_double else ("0x1.555556p-2f", "-9.934108e-9f") %}
#ifndef HAS_LOG_{{ T }}
#define HAS_LOG_{{ T }}
// The logarithm of what is not negative, and in `low` what that lost. So it is for every name that ends in `_low`.
INLINE {{ T }} log_parts_{{ T }}({{ T }} size, {{ T }} *low) {
    const {{ T }} zero = 0, one = 1;
    // size = 2^e m, with m between the roots of 1/2 and 2.
    const {{ T }} lift = size < 0x1p-{{ bias - 1 }}{{ f }} ? 64 * one : zero;
    const {{ I }} bits = as_{{ I }}(lift > 0 ? size * 0x1p64f : size);
    const {{ I }} twos = (bits - as_{{ I }}(one * 0.70710678f)) >> {{ digits }};
    const {{ T }} e = convert_{{ T }}(twos) - lift, m = as_{{ T }}(bits - (twos << {{ digits }}));
    // ln m = 2 (s + s^3 / 3 + ...). A product that must be rounded is an fma with zero, which no compiler fuses further.
    const {{ T }} sum = m + 1, inverse = 1 / sum, s = fma(m - 1, inverse, zero);
    const {{ T }} s_low = (fma(-s, sum, m - 1) - s * (m - (sum - 1))) * inverse;
    const {{ T }} square = fma(s, s, zero), cube = fma(square, s, zero), term = fma(cube, one * {{ third }}, zero);
    const {{ T }} cube_low = fma(square, s, -cube) + fma(s, s, -square) * s + 3 * square * s_low;
    {{ T }} series = 0;
{% for power in range(25 if is_double else 13, 3, -2) %}
    series = (series + {{ 1 / power }}{{ f }}) * square;
{% endfor %}
    const {{ T }} term_low = fma(cube, one * {{ third }}, -term) + cube_low * {{ third }} + cube * {{ third_low }} + cube * series;
    const {{ T }} half_ln = s + term, half_ln_low = (s - half_ln + term) + (term_low + s_low);
    const {{ T }} ln = e * {{ ln2 }} + 2 * half_ln;
    *low = (e * {{ ln2 }} - ln + 2 * half_ln) + (2 * half_ln_low + e * {{ ln2_low }});
    return size == 0 ? -INFINITY * one : size < INFINITY ? ln : size;
}

// log() may be 3 ulp off, which moves the buckets that models make of log(x) / log(2). This rounds all but correctly.
INLINE {{ T }} log_exactly_{{ T }}({{ T }} x) {
    {{ T }} low;
    const {{ T }} ln = log_parts_{{ T }}(x, &low);
    return x < 0 ? ({{ T }})(NAN) : ln + low;
}
#endif
