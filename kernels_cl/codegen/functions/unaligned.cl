typedef {{ type }} __attribute__((aligned(1))) unaligned_{{ type }};
