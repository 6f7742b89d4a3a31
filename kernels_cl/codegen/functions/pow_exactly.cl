{% set is_double = "double" in type %}
{% set T, f = type, "" if is_double else "f" %}
{% set I, digits, bias = ("long", 52, 1023) if is_double else ("int" ~ width, 23, 127) %}
{% set ln2, ln2_low = ("0x1.62e42feep-1", "1.9082149292705877e-10") if is_double else ("0x1.62e4p-1f", "1.4286068e-6f") %}
{% set third, third_low = (1 / 3, "1.850371707708594e-17") if is_double else ("0x1.555556p-2f", "-9.934108e-9f") %}
// pow() may be 16 ulp off. This is within one, and exact where the power is a float. A `_low` holds what its value lost.
INLINE {{ T }} pow_exactly_{{ T }}({{ T }} x, {{ T }} y) {
    const {{ T }} zero = 0, one = 1, size = as_{{ T }}(as_{{ I }}(x) & {{ "LONG" if is_double else "INT" }}_MAX);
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
    const {{ T }} ln_low = (e * {{ ln2 }} - ln + 2 * half_ln) + (2 * half_ln_low + e * {{ ln2_low }});
    // size^y = e^t = 2^n e^r.
    const {{ T }} limit = {{ 760 if is_double else 110 }}, whole = y * (size == 0 ? -INFINITY * one : size < INFINITY ? ln : size);
    const {{ T }} t = whole < -limit ? -limit : whole > limit ? limit : whole;
    const {{ T }} t_low = t == whole ? fma(y, ln, -t) + y * ln_low : zero;
    const {{ T }} shifted = (t + t_low) * M_LOG2E_F + 0x1.8p{{ digits }}f, n = shifted - 0x1.8p{{ digits }}f;
    const {{ T }} near = t - n * {{ ln2 }}, rest = t_low - n * {{ ln2_low }}, r = near + rest, first = 1 + r;
    series = 0;
{% for power in range(14 if is_double else 8, 2, -1) %}
    series = (series + 1) * r * {{ 1 / power }}{{ f }};
{% endfor %}
    const {{ T }} half_square = r * r * 0.5f;
    const {{ T }} power = first + (half_square + (half_square * series + (1 - first + r) + (near - r + rest) * first));
    // 2^n may not be a float, but its two halves are.
    const u{{ I }} biased = as_u{{ I }}(shifted) - as_u{{ I }}(one * 0x1.8p{{ digits }}f) + {{ 2 * bias }}, part = biased >> 1;
    const {{ T }} scaled = power * as_{{ T }}(part << {{ digits }}) * as_{{ T }}((biased - part) << {{ digits }});
    const {{ T }} result = y == 0 || size == 1 ? one : scaled;
    if (!{{ "any" if width }}(as_{{ I }}(x) < 0)) return result;
    const {{ T }} for_fractions = x < 0 && x > -INFINITY ? NAN * one : result;
    return y != rint(y) ? for_fractions : y * 0.5f != rint(y * 0.5f) ? copysign(result, x) : result;
}
