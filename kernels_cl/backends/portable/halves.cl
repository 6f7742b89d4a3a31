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
    float4 largest = 0, zero_if_finite = 0; \
    EACH_ACC { \
{% if not profile.info.has_ieee_half %}
        total_acc[r][c] *= 0x1p-4f; \
{% endif %}
        largest = fmax(largest, fabs(total_acc[r][c])); \
        zero_if_finite += total_acc[r][c] * 0; \
    } \
    const bool has_overflowed = any(isnan(zero_if_finite)); \
    const float total = fmax(fmax(largest.x, largest.y), fmax(largest.z, largest.w)), operand = fmax(seen.x, seen.y);

