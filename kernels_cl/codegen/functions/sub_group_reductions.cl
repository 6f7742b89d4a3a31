{{ profile.sub_groups.preamble }}
#define sub_group_add sub_group_reduce_add
// The built-in functions may pass over a NaN.
{% for name in ("max", "min") %}
INLINE float sub_group_{{ name }}(float own) {
    const float found = sub_group_reduce_{{ name }}(own);
    return sub_group_any(isnan(own)) ? NAN : found;
}
{% endfor %}
