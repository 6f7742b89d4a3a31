// Weights are read once, so they bypass the first cache. As read-only loads, ptxas would put them off until their use.
{% for count in [1, 2, 4] %}
{% set type, names = "uint" ~ (count if count > 1 else ""), "xyzw"[:count] %}
INLINE {{ type }} load_once{{ count }}(global const void *address) {
{% if profile.inline_ptx %}
    uint {{ names | join(", ") }};
    asm volatile("ld.global.L1::no_allocate{{ ".v%d" % count if count > 1 }}.b32 { %{{ range(count) | join(", %") }} }, [%{{ count }}];"
        : "=r"({{ names | join('), "=r"(') }}) : "l"(address));
    return ({{ type }})({{ names | join(", ") }});
{% else %}
    return *(global const {{ type }} *)address;
{% endif %}
}
{% endfor %}
