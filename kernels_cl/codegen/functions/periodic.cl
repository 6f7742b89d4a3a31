{% for name in ["sin", "cos", "tan"] %}
INLINE {{ type }} {{ name }}_{{ type }}({{ type }} x) {
{% if width and profile.info.is_cpu %}
    // If one lane is this large, PoCL 3.1 reduces them all in a way that is wrong for small ones.
    if (any(fabs(x) >= 0x1p23f || x != x)) {
        float lanes[{{ width }}];
        vstore{{ width }}(x, 0, lanes);
        NO_UNROLL for (int lane = 0; lane < {{ width }}; lane++) lanes[lane] = {{ name }}(lanes[lane]);
        return vload{{ width }}(0, lanes);
    }
{% endif %}
    return {{ name }}(x);
}
{% endfor %}
