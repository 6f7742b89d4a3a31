{# What surrounds every kernel: a few helpers and its hooks. #}
{% if profile.has_double %}
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
{% endif %}
#define INLINE static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size({{ group_size }}, 1, 1))) void run(PARAMS)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
{% if profile.longest_launch_seconds %}
{% include "codegen/narrow_ids.cl" %}
{% endif %}

// A float that does not fit becomes the lowest integer, as on the CPU.
#define truncated_int(x) ((x) >= -0x1p31f && (x) < 0x1p31f ? (int)(x) : INT_MIN)
#define truncated_long(x) ((x) >= -0x1p63f && (x) < 0x1p63f ? (long)(x) : (x) > 0 && (x) < 0x1p64f ? (long)(ulong)(x) : LONG_MIN)

INLINE int floor_div(int x, int divisor) { return x >= 0 ? x / divisor : ~(~x / divisor); }

INLINE long checked(long position, long extent, global int *flag, long code) {
    if ((ulong)position < (ulong)extent) return position;
    atomic_max(flag, (int)code);
    return 0;
}

{% for function in functions %}
{{ function }}

{% endfor %}
{{ body }}
