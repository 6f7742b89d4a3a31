// `wgmma`: four warps multiply 64 rows from their registers with a right operand in local memory.
// That lies in pieces of four words, one word from each quad of a chunk of 16 k. A plane holds eight pieces of every column.
#define PIECE(columns, column, piece) ((uint)(piece) / 8 * 8 * (columns) + (uint)(column) / 8 * 64 + ((piece) & 7) * 8 + ((column) & 7))

// A warp puts one chunk of eight columns there.
INLINE void stage_fragment(local float4 *stage, int columns, int column, int chunk, Fragment words) {
    const int lane = get_local_id(0) % 32;
{% if profile.inline_ptx %}
{% set batch = [words, 4] | min %}
{% for first in range(0, words, batch) %}
    asm volatile("stmatrix.sync.aligned.m8n8.x{{ batch }}.shared.b16 [%0], { %1, %2{{ ", %3, %4" if batch == 4 }} };"
        :: LOCAL_ADDRESS(stage + PIECE(columns, column, chunk * {{ words }} + {{ first }}) + lane % {{ 8 * batch }})
           {%- for w in range(first, first + batch) %}, "r"(words.at[{{ w }}]){% endfor %} : "memory");
{% endfor %}
{% else %}
    for (int w = 0; w < {{ words }}; w++)
        ((local uint *)(stage + PIECE(columns, column + lane / 4, chunk * {{ words }} + w)))[lane % 4] = words.at[w];
{% endif %}
}

{# Defines `start_NAME` and `await_NAME`, for sums = lefts * rights, or += if `keep`.
   With `local_rows`, the lefts are halves in local memory too: planes of so many rows by 64 k, with the 128-byte swizzle. #}
{% macro wgmma_product(name, columns, chunks, local_rows=0) %}
{% set count = columns // 2 %}
{% set sum_operands %}{% for i in range(count) %}"+f"(acc[{{ i }}]){{ ", " if not loop.last }}{% endfor %}{% endset %}
INLINE void start_{{ name }}(float *acc, {{ "local const void" if local_rows else "const Fragment" }} *lefts, local const float4 *rights, int keep, local Fragment *exchange) {
{% if profile.inline_ptx %}
    // 128 bytes from one piece to the next, and 1,024 from one group of eight columns to the next.
    const ulong descriptor = 0x4000080000ul | ((uint)(ulong)rights & 0x3ffff) >> 4;
    asm volatile("{{ defer[0] }} { .reg .pred keep, always; .reg .b64 at{{ ", left_at" if local_rows }};\n"
        "setp.ne.b32 keep, %{{ count + 1 }}, 0; setp.eq.b32 always, 0, 0; wgmma.fence.sync.aligned;\n"
{% for instructions in [fragment.corrections, fragment.main] if instructions %}
{% set is_first = loop.first %}
{% for number in range(chunks * instructions | length) %}
{% set chunk = number // instructions | length %}
{% set kind, left, right = instructions[number % instructions | length] %}
{% set pair, first = (chunk * words + right) // 2, count + 2 + 2 * (chunk * words + left) %}
        "add.s64 at, %{{ count }}, {{ pair // 4 * 8 * columns + pair % 4 * 16 }};\n"
{% if local_rows %}
        "add.s64 left_at, %{{ count + 2 }}, {{ chunk // 4 * 8 * local_rows + chunk % 4 * 2 }};\n"
{% endif %}
        "wgmma.mma_async.sync.aligned.m64n{{ columns }}k{{ 8 if kind == "tf32" else 16 }}.f32.{{ kind }}.{{ kind }} "
        "{ {% for i in range(count) %}%{{ i }}{{ ", " if not loop.last }}{% endfor %} }, "
        "{% if local_rows %}left_at{% else %}{ %{{ first }}, %{{ first + 1 }}, %{{ first + 2 }}, %{{ first + 3 }} }{% endif %}, at, {{ "keep" if is_first and loop.first else "always" }}, 1, 1{{ ", 0" if local_rows }}{{ ", 0" if kind != "tf32" }};\n"
{% endfor %}
{% endfor %}
        "wgmma.commit_group.sync.aligned; } {{ defer[1] }}"
        : {{ sum_operands }}
        : "l"(descriptor), "r"(keep){{ ', "l"(0x4000004000010000ul | ((uint)(ulong)lefts & 0x3ffff) >> 4)' if local_rows }}{% for chunk in range(chunks) if not local_rows %}{% for w in range(words) %},
          "r"(lefts[{{ 2 * chunk }}].at[{{ w }}]), "r"(lefts[{{ 2 * chunk + 1 }}].at[{{ w }}]){% endfor %}{% endfor %}

        : "memory");
{% else %}
    const int item = get_local_id(0);
    for (int i = 0; i < {{ 2 * chunks }}; i++) exchange[i * {{ group_size }} + item] = lefts[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < {{ count }}; i++) {
        const int column = i / 4 * 8 + item % 4 * 2 + i % 2;
        float sum = keep ? acc[i] : 0;
        for (int quad = 0; quad < {{ 4 * chunks }}; quad++) {
            Fragment right;
            for (int w = 0; w < {{ words }}; w++)
                right.at[w] = ((local const uint *)(rights + PIECE({{ columns }}, column, quad / 4 * {{ words }} + w)))[quad % 4];
            sum += fragment_product(exchange[(quad / 4 * 2 + i / 2 % 2) * {{ group_size }} + (item & ~3) + quad % 4], right);
        }
        acc[i] = sum;
    }
{% endif %}
}

INLINE void await_{{ name }}(float *acc) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} wgmma.wait_group.sync.aligned 0; {{ defer[1] }}" : {{ sum_operands }} :: "memory");
{% else %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}
{% endmacro %}
