INLINE {{ type }} divide_exactly_{{ type }}({{ type }} dividend, {{ type }} divisor) {
    const {{ type }} rough = dividend / divisor;
{% if profile.info.rounds_division or "double" in type %}
    return rough;
{% else %}
    // A GPU's quotient may be off in its last digits, which Floor or Cast would turn into a whole unit.
    const {{ type }} correction = fma(-rough, divisor, dividend) / divisor;
    return isfinite(correction) && correction != 0 ? rough + correction : rough;  // two fabs() crash one CPU driver's compiler
{% endif %}
}
