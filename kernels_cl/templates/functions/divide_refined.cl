INLINE {{ type }} divide_refined_{{ type }}({{ type }} dividend, {{ type }} divisor) {
    const {{ type }} quotient = dividend / divisor;
    const {{ type }} refined = quotient + fma(-quotient, divisor, dividend) / divisor;
    return refined == refined ? refined : quotient;
}
