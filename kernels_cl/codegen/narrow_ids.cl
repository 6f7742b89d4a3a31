// Dividing a 64-bit id is a long routine on a small GPU.
#define get_global_id(n) ((uint)get_global_id(n))
#define get_local_id(n) ((uint)get_local_id(n))
#define get_group_id(n) ((uint)get_group_id(n){{ " + (uint)get_global_offset(n) / %d" % group_size if in_parts }})
{% if in_parts and in_parts.resumes %}
// The offset in the second dimension counts the legs before this one.
#define FIRST_STEP ((int)get_global_offset(1) * {{ size(in_parts.most_steps) }})
#define END_STEP (FIRST_STEP + min({{ size(in_parts.steps) }} - FIRST_STEP, {{ size(in_parts.most_steps) }}))
#define IS_LAST_LEG (END_STEP == {{ size(in_parts.steps) }})
{% endif %}
