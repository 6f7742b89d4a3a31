{% if profile.inline_ptx %}
{% include "backends/nvidia/functions/shuffled.cl" %}
#define neighbour(exchange, own, distance) shuffled_float(own, distance)
{% else %}
// The value of the work-item in this warp whose number differs in the bits of `distance`.
INLINE float neighbour(local Fragment *exchange, float own, int distance) {
    exchange[get_local_id(0)].at[0] = as_uint(own);
    barrier(CLK_LOCAL_MEM_FENCE);
    const float other = as_float(exchange[get_local_id(0) ^ distance].at[0]);
    barrier(CLK_LOCAL_MEM_FENCE);
    return other;
}
{% endif %}
