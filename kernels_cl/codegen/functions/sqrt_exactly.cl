INLINE {{ type }} sqrt_exactly_{{ type }}({{ type }} x) {
    const {{ type }} rough = sqrt(x);
{% if profile.info.rounds_division or "double" in type %}
    return rough;
{% else %}
    // A GPU's root may be off in its last digits, which Floor or Cast would turn into a whole unit.
    const {{ type }} correction = fma(-rough, rough, x) / (2 * rough);
    return isfinite(correction) && correction != 0 ? rough + correction : rough;
{% endif %}
}
