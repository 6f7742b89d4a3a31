{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
// A work-item turns four neighbouring k of one column into an MMA fragment. The columns of a group of eight are neighbours.
KERNEL {
    const int item = get_global_id(0), t = item % 4, group = item / 32 / {{ size(chunks) }};
    const int column = group * 8 + item / 4 % 8, k = item / 32 % {{ size(chunks) }} * 16 + 4 * t;
    if (column >= {{ size(columns) }}) return;
    const float4 values = weights(ARGS, column, k / 4);
{% if words == 2 %}
    const Fragment words = to_fragment(values, false);
{% else %}
    // Adding to some NaNs would make numbers of them.
    const float4 tamed = isnan(values) ? (float4)as_float(0x7fc00000) : values;
    Fragment words = to_fragment(tamed, false);
    vstore4(as_uint4(tamed) + {{ half_a_digit }}, 0, words.at);
{% endif %}
    global uint *packed = {{ buffer(packed, true) }} + place(ARGS, column, k / 4);
    UNROLL for (int w = 0; w < {{ words }}; w++) packed[{{ word_step }} * w] = words.at[w];
}
{% endblock %}
