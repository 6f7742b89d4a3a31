INLINE {{ type }} round_to_half_{{ type }}({{ type }} value) {
    ushort{{ width }} bits;
    vstore_half{{ width }}_rte(value, 0, (half *)&bits);
    return vload_half{{ width }}(0, (const half *)&bits);
}
