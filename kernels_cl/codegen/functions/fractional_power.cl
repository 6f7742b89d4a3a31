// base^(exponent / 2^58) for a positive base, rounded to a double's 53 bits and then down; or 2^63 if it is no less.
// It is computed in fixed point, so it needs no float64 and is the same on every driver.
INLINE ulong fractional_power_ulong(ulong base, ulong exponent) {
    // Each squaring of the mantissa gives one more bit of its logarithm.
    const ulong twos = 63 - clz(base | 1);
    ulong mantissa = base << (63 - twos), logarithm = 0;
    NO_UNROLL for (int bit = 0; bit < 64; bit++) {
        const ulong high = mul_hi(mantissa, mantissa), carry = high >> 63;
        mantissa = carry ? high : high << 1 | mantissa * mantissa >> 63;
        logarithm = logarithm << 1 | carry;
    }
    const ulong whole = exponent * twos, total = whole + mul_hi(exponent, logarithm), shift = total >> 58;
    if (mul_hi(exponent, twos) || total < whole || shift > 62) return 1ul << 63;
    // Taylor's series for e^r, with 63 bits after the point.
    const ulong r = mul_hi(total << 6 | exponent * logarithm >> 58, 0xb17217f7d1cf79abul);
    ulong power = 1ul << 63;
    NO_UNROLL for (uint n = 20; n > 0; n--) power = (1ul << 63) + mul_hi(power, r) / n;
    return (((power >> 1) + 512) & ~1023ul) >> (62 - shift);
}
