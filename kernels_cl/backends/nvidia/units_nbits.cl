{% include "backends/nvidia/load_once.cl" %}
{% set count = projection.bits // 4 %}
{% macro half_scales(table) %}{{ "true" if table.scales.buffer.dtype.itemsize == 2 else "false" }}{% endmacro %}
// A work-item's share of a unit of quantised weights: eight k of the columns 2g and 2g + 1, as they lie in memory.
typedef struct { uint2 words[{{ count }}], scales; ushort zeros; } Unit;
#define OWN_COLUMN(g, h) (2 * (g) + (h))

// Units past the end repeat the last. Their activations are zero.
INLINE Unit load_unit(PARAMS, int matrix, int tile, int unit) {
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    tile = min(tile, {{ projection.tiles - 1 }}), unit = min(unit, {{ projection.units - 1 }});
    Unit share;
{% for table in tables %}
{% set m = loop.index0 %}
    if (matrix == {{ m }}) {
        UNROLL for (int w = 0; w < {{ count }}; w++)
            share.words[w] = load_once2({{ buffer(table.words.buffer) }} + locate_words{{ m }}(ARGS, tile, (4 * unit + t) * {{ count }} + w, g));
        global const void *scales = {{ buffer(table.scales.buffer) }} + locate_scales{{ m }}(ARGS, tile, unit, g);
        share.scales = {{ half_scales(table) }} ? (uint2)(load_once1(scales), 0) : load_once2(scales);
{% if table.zeros.buffer %}
        share.zeros = *(global const ushort *)({{ buffer(table.zeros.buffer) }} + locate_zeros{{ m }}(ARGS, tile, unit, g));
{% else %}
        share.zeros = {{ table.zeros.value * 257 }};
{% endif %}
    }
{% endfor %}
    return share;
}

// Asks the second cache for a unit that is due later.
INLINE void prefetch_unit(PARAMS, int matrix, int tile, int unit) {
{% for table in tables if profile.inline_ptx %}
    if (matrix == {{ loop.index0 }} && tile < {{ projection.tiles }} && unit < {{ projection.units }}) {
        asm volatile("prefetch.global.L2 [%0];" :: "l"({{ buffer(table.words.buffer) }} +
            locate_words{{ loop.index0 }}(ARGS, tile, {{ 4 * count }} * unit + get_local_id(0) % 8 * {{ count }} / 2, 0)));
        asm volatile("prefetch.global.L2 [%0];" :: "l"({{ buffer(table.scales.buffer) }} + locate_scales{{ loop.index0 }}(ARGS, tile, unit, 0)));
    }
{% endfor %}
}

INLINE float2 scales_of(Unit share, int matrix) {
{% for table in tables %}
    const uint first{{ loop.index0 }} = share.scales.x;
    if (matrix == {{ loop.index0 }}) return {{ half_scales(table) }} ? vload_half2(0, (const half *)&first{{ loop.index0 }}) : as_float2(share.scales);
{% endfor %}
    return 0;
}

// a * b + c, for two halves in each word.
INLINE uint fma_halves(uint a, uint b, uint c) {
    uint result;
{% if profile.inline_ptx %}
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
{% else %}
    vstore_half2_rte(vload_half2(0, (half *)&a) * vload_half2(0, (half *)&b) + vload_half2(0, (half *)&c), 0, (half *)&result);
{% endif %}
    return result;
}

// Two fields, under the bits of the half 1024, whose last bit is worth 1.
INLINE uint fields_plus_1024(uint word, uint mask) {
{% if profile.inline_ptx %}
    uint result;
    asm("lop3.b32 %0, %1, %2, 0x64006400, 0xea;" : "=r"(result) : "r"(word), "r"(mask));
    return result;
{% else %}
    return word & mask | 0x64006400;
{% endif %}
}

// Gives `fragments[2 * chunk + h]`: the integers less their zero point, which are exact as halves.
INLINE void unpack(Unit share, int matrix, Fragment *fragments) {
    UNROLL for (int h = 0; h < 2; h++) {
        const uint zero = share.zeros >> 8 * h & 255, less_1024 = (0xe400 + zero) * 0x10001;
        UNROLL for (int chunk = 0; chunk < 2; chunk++) {
            const uint2 words = share.words[{{ "chunk" if count == 2 else 0 }}];
{% if count == 1 %}
            // The upper field of a byte is worth 16, so it needs no shift: it becomes 64 plus the field.
            const uint word = (h ? words.y : words.x) >> 8 * chunk, less_64 = (0xd400 + 16 * zero) * 0x10001;
            const uint second = fma_halves(fields_plus_1024(word, 0x00f000f0), 0x2c002c00, less_64);
{% else %}
            const uint word = h ? words.y : words.x;
            const uint second = fma_halves(fields_plus_1024(word >> 8, 0x00ff00ff), 0x3c003c00, less_1024);
{% endif %}
            const uint first = fma_halves(fields_plus_1024(word, {{ "0x000f000f" if count == 1 else "0x00ff00ff" }}), 0x3c003c00, less_1024);
            fragments[2 * chunk + h] = (Fragment){ {first, second} };
        }
    }
}
