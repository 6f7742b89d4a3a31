// An MMA fragment holds four neighbouring k in {{ words }} 32-bit words. Each instruction takes two words of each operand.
{% if fragment.corrections %}
// A float is split into a tf32 high part and the low rest, and the first four words are the high parts.
{% endif %}
{% if fragment.name == "tf32+bf16" %}
// The others hold (low, high) on the left and (high, low) on the right as bfloat16: one product adds both cross terms.
{% elif fragment.name == "3xtf32" %}
// The others are the low parts, and each cross term has a product of its own.
{% endif %}
// In a warp, item 4 * g + t holds quad t of rows g and g + 8 and of column g, and gets columns 2t and 2t + 1 of those rows.
typedef struct { uint at[{{ words }}]; } Fragment;
#define IS_FINITE(v) (fabs(v.x) + fabs(v.y) + fabs(v.z) + fabs(v.w) < INFINITY)

{% set narrow = (fragment.main + fragment.corrections)[-1].type %}
INLINE uint {{ "rounded(float x)" if narrow == "tf32" else "paired(float first, float second)" }} {
    uint word;
{% if profile.inline_ptx and narrow == "tf32" %}
    asm("cvt.{{ "rn" if profile.has_instruction("wgmma") else "rna" }}.tf32.f32 %0, %1;" : "=r"(word) : "f"(x));
{% elif profile.inline_ptx %}
    asm("cvt.rn.{{ narrow }}x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
{% elif narrow == "tf32" %}
    word = x == x ? as_uint(x) + 0x1000 : as_uint(x);
{% elif narrow == "bf16" %}
    word = (first == first ? as_uint(first) + 0x8000 : 0x7fc00000) >> 16;
    word |= (second == second ? as_uint(second) + 0x8000 : 0x7fc00000) & 0xffff0000;
{% else %}
    vstore_half2((float2)(first, second), 0, (half *)&word);
{% endif %}
    return word;
}

INLINE Fragment to_fragment(float4 values, bool is_left) {
    Fragment words;
{% if fragment.corrections %}
    const float4 high = as_float4((as_uint4(values) + 0x1000) & 0xffffe000), low = values - high;
{% for i in range(4) %}
    words.at[{{ i }}] = as_uint(high.s{{ i }});
{% if narrow == "tf32" %}
    words.at[{{ i + 4 }}] = as_uint(low.s{{ i }});
{% else %}
    words.at[{{ i + 4 }}] = is_left ? paired(low.s{{ i }}, high.s{{ i }}) : paired(high.s{{ i }}, low.s{{ i }});
{% endif %}
{% endfor %}
{% elif narrow == "tf32" %}
{% for i in range(4) %}
    words.at[{{ i }}] = rounded(values.s{{ i }});
{% endfor %}
{% else %}
    words.at[0] = paired(values.x, values.y);
    words.at[1] = paired(values.z, values.w);
{% endif %}
    return words;
}

{% if not profile.inline_ptx %}
// What the hardware makes of two words, and of two fragments.
INLINE float f16_product(uint left, uint right) { return dot(vload_half2(0, (half *)&left), vload_half2(0, (half *)&right)); }
INLINE float tf32_product(uint left, uint right) { return as_float(left & 0xffffe000) * as_float(right & 0xffffe000); }
INLINE float bf16_product(uint left, uint right) {
    return as_float(left << 16) * as_float(right << 16) + as_float(left & 0xffff0000) * as_float(right & 0xffff0000);
}
INLINE float fragment_product(Fragment left, Fragment right) {
    float sum = 0;
{% for kind, left, right in fragment.corrections + fragment.main %}
    sum += {{ kind }}_product(left.at[{{ left }}], right.at[{{ right }}]) + {{ kind }}_product(left.at[{{ left + 1 }}], right.at[{{ right + 1 }}]);
{% endfor %}
    return sum;
}
#define EXCHANGE(count) local Fragment exchange[{{ group_size }} * (count)]
{% else %}
#define EXCHANGE(count) local Fragment *exchange = 0
{% endif %}

{# Defines `name`, which adds 16 k of `down` blocks of 16 rows times `across` blocks of 8 columns to `acc`. #}
{% macro mma(name, down, across) %}
INLINE void {{ name }}(local Fragment *exchange, float4 *acc, const Fragment *lefts, const Fragment *rights) {
{% if profile.inline_ptx %}
{% for kind, word, right_word in (fragment.main + fragment.corrections) | reverse %}
    UNROLL for (int r = 0; r < {{ down }}; r++)
        UNROLL for (int c = 0; c < {{ across }}; c++) {
            const float4 sum = acc[r * {{ across }} + c];
            float x = sum.x, y = sum.y, z = sum.z, w = sum.w;
            asm volatile("mma.sync.aligned.m16n8k{{ 8 if kind == "tf32" else 16 }}.row.col.f32.{{ kind }}.{{ kind }}.f32 "
                "{ %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
                : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                : "r"(lefts[2 * r].at[{{ word }}]), "r"(lefts[2 * r + 1].at[{{ word }}]),
                  "r"(lefts[2 * r].at[{{ word + 1 }}]), "r"(lefts[2 * r + 1].at[{{ word + 1 }}]),
                  "r"(rights[c].at[{{ right_word }}]), "r"(rights[c].at[{{ right_word + 1 }}]));
            acc[r * {{ across }} + c] = (float4)(x, y, z, w);
        }
{% endfor %}
{% else %}
    const int item = get_local_id(0), row_start = item & ~3, column_start = (item & ~31) + 8 * (item & 3);
    for (int i = 0; i < {{ 2 * down + across }}; i++)
        exchange[i * {{ group_size }} + item] = i < {{ 2 * down }} ? lefts[i] : rights[i - {{ 2 * down }}];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < {{ 4 * down * across }}; i++) {
        local const Fragment *row = exchange + (i / {{ 4 * across }} * 2 + i / 2 % 2) * {{ group_size }} + row_start;
        local const Fragment *column = exchange + ({{ 2 * down }} + i / 4 % {{ across }}) * {{ group_size }} + column_start + i % 2 * 4;
        float sum = 0;
        for (int quad = 0; quad < 4; quad++) sum += fragment_product(row[quad], column[quad]);
        ((float *)acc)[i] += sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}
{% endmacro %}
{% block kernel %}{% endblock %}
