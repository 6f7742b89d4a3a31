INLINE {{ type }} divide_exactly_{{ type }}({{ type }} dividend, {{ type }} divisor) {
    const {{ type }} rough = dividend / divisor;
{% if profile.info.rounds_division or "double" in type %}
    return rough;
{% else %}
    // A GPU's quotient may be off in its last digits, which Floor or Cast would turn into a whole unit.
{% if profile.info.has_fma %}
    const {{ type }} correction = fma(-rough, divisor, dividend) / divisor;
{% else %}
    const {{ type }} a = as_{{ type }}(as_int{{ width }}(rough) & ~0xfff), b = as_{{ type }}(as_int{{ width }}(divisor) & ~0xfff);  // products of such halves are exact
    const {{ type }} correction = (dividend - a * b - a * (divisor - b) - (rough - a) * b - (rough - a) * (divisor - b)) / divisor;
{% endif %}
    return isfinite(correction) && correction != 0 ? rough + correction : rough;  // two fabs() crash one CPU driver's compiler
{% endif %}
}
