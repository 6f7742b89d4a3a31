// Weights are read once, so they bypass the first cache. Being volatile, these loads stay ahead of the arithmetic.
{% for count in [2, 4] %}
INLINE uint{{ count }} load_once{{ count }}(global const void *address) {
{% if profile.inline_ptx %}
{% set names = "xyzw"[:count] %}
    uint {{ names | join(", ") }};
    asm volatile("ld.global.nc.L1::no_allocate.v{{ count }}.b32 { %{{ range(count) | join(", %") }} }, [%{{ count }}];"
        : "=r"({{ names | join('), "=r"(') }}) : "l"(address));
    return (uint{{ count }})({{ names | join(", ") }});
{% else %}
    return *(global const uint{{ count }} *)address;
{% endif %}
}
{% endfor %}
