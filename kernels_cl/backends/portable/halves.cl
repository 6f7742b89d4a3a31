{# Multiplying in float16, and telling afterwards from `total_acc` whether that was good enough. #}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
{% if profile.info.has_ieee_half %}
#define LEFT_AS_half(quad) convert_half4(quad)
#define RIGHT_AS_half(quad) convert_half4(quad)
#define SHOWS_UNDERFLOW(total, operand) (!((total) > 0x1p-12f * sqrt((float){{ size(matmul.K) }})))
{% else %}
// Numbers below 2^-14 may become zero. Scaling lifts the sums clear of that; what is lost of one operand is harmless
// while the totals are large beside the other, of which `seen` holds a sample.
#define SEEN(quad) (latest = convert_half4(quad), seen = fmax(seen, fabs(latest.lo)), latest)
#define LEFT_AS_half(quad) (SEEN(quad) * (half)16)
#define RIGHT_AS_half(quad) SEEN(quad)
#define SHOWS_UNDERFLOW(total, operand) (!((total) > 0x1p-8f * fmax(operand, 0.25f) * sqrt((float){{ size(matmul.K) }})))
{% endif %}
#define START_HALVES half4 latest; half2 seen = 0;
#define FINISH_HALVES \
    int4 largest = 0;  /* as bits, in which a NaN is larger than infinity */ \
    EACH_ACC { \
{% if not profile.info.has_ieee_half %}
        total_acc[r][c] *= 0x1p-4f; \
{% endif %}
        largest = max(largest, as_int4(total_acc[r][c]) & INT_MAX); \
    } \
    const int bits = max(max(largest.x, largest.y), max(largest.z, largest.w)); \
    const bool has_overflowed = bits >= as_int(INFINITY); \
    const float total = as_float(bits), operand = fmax(seen.x, seen.y);

