// A bfloat16 is the upper half of a float. Rounding is to the nearest even, and must not turn a NaN into an infinity.
INLINE {{ type }} round_to_bfloat16_{{ type }}({{ type }} value) {
    const uint{{ width }} bits = as_uint{{ width }}(value);
    return as_{{ type }}(isnan(value) ? (uint{{ width }})0x7fc00000u : (bits + 0x7fffu + (bits >> 16 & 1u)) & 0xffff0000u);
}
