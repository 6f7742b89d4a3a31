{% from "codegen/functions/exact_parts.cl" import is_double, T, f, I, digits, bias, ln2, ln2_low with context %}
{% include "codegen/functions/log_exactly.cl" %}

// pow() may be 16 ulp off. This is within one, and exact where the power is a float.
INLINE {{ T }} pow_exactly_{{ T }}({{ T }} x, {{ T }} y) {
    const {{ T }} zero = 0, one = 1, size = as_{{ T }}(as_{{ I }}(x) & {{ "LONG" if is_double else "INT" }}_MAX);
    {{ T }} ln_low;
    const {{ T }} ln = log_parts_{{ T }}(size, &ln_low);
    // size^y = e^t = 2^n e^r.
    const {{ T }} limit = {{ 760 if is_double else 110 }}, whole = y * ln;
    const {{ T }} t = whole < -limit ? -limit : whole > limit ? limit : whole;
    const {{ T }} t_low = t == whole ? fma(y, ln, -t) + y * ln_low : zero;
    const {{ T }} shifted = (t + t_low) * M_LOG2E_F + 0x1.8p{{ digits }}f, n = shifted - 0x1.8p{{ digits }}f;
    const {{ T }} near = t - n * {{ ln2 }}, rest = t_low - n * {{ ln2_low }}, r = near + rest, first = 1 + r;
    {{ T }} series = 0;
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
