{% extends "contraction_tensor.cl" %}
{% block steps %}
{% set chunks, count = tile.depth // 16, tile.columns // 2 %}
{% set stage_quads = tile.columns * chunks * words %}
{% set jobs, warps = tile.columns // 8 * chunks, group_size // 32 %}
{% set turns = -(-jobs // warps) %}
// The right operand lies in local memory as `wgmma` wants it: for each column 128 bytes in pieces of four words,
// one word from each quad of a chunk, with the pieces swizzled by the column. Further pieces go in further planes.
#define PIECE(column, piece) ((uint)(piece) / 8 * {{ 8 * tile.columns }} + (column) * 8 + ((piece) & 7 ^ (column) & 7))
#define EACH_SUM UNROLL for (int i = 0; i < {{ count }}; i++)
// A job is a warp's turn at one chunk of eight columns.
#define EACH_JOB UNROLL for (int turn = 0; turn < {{ turns }}; turn++) { \
    const int job = item / 32 + turn * {{ warps }}, column = job / {{ chunks }} * 8, chunk = job % {{ chunks }}; \
    if ({{ "job >= %d" % jobs if jobs % warps else "false" }}) break;
#define LEFT_QUAD(step) ARGS, batch, first_row + row + i % 2 * 8, step, i / 2 * 4 + t
#define RIGHT_QUAD(step) ARGS, batch, first_column + column + g, step, 4 * chunk + t
#define FETCH_LEFT(step) if ((step) < last_step) \
    UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++) next_left[i] = fetch_left(LEFT_QUAD(step));
#define FETCH_RIGHT(step) if ((step) < last_step) EACH_JOB next_right[turn] = fetch_right(RIGHT_QUAD(step)); }
#define STAGE(step) (shared + ((step) - first_step) % 2 * {{ stage_quads }})
// The fence waits for every load in flight. Fetches start just after it, and the branch keeps them there.
#define SHARE_RIGHT(step) if ((step) < last_step) { \
    EACH_JOB share(STAGE(step), column, chunk, right_words(RIGHT_QUAD(step), next_right[turn])); } \
    {{ 'asm volatile("%s fence.proxy.async.shared::cta; %s" ::: "memory");' % defer if profile.inline_ptx }} }

INLINE void share(local float4 *stage, int column, int chunk, Words words) {
    const int lane = get_local_id(0) % 32;
{% if profile.inline_ptx %}
{% set batch = [words, 4] | min %}
{% for first in range(0, words, batch) %}
    asm volatile("stmatrix.sync.aligned.m8n8.x{{ batch }}.shared.b16 [%0], { %1, %2{{ ", %3, %4" if batch == 4 }} };"
        :: "r"((uint)(ulong)(stage + PIECE(column + lane % 8, chunk * {{ words }} + {{ first }} + lane / 8 % {{ batch }})))
           {%- for w in range(first, first + batch) %}, "r"(words.at[{{ w }}]){% endfor %} : "memory");
{% endfor %}
{% else %}
    for (int w = 0; w < {{ words }}; w++)
        ((local uint *)(stage + PIECE(column + lane / 4, chunk * {{ words }} + w)))[lane % 4] = words.at[w];
{% endif %}
}

// sums = lefts * rights, or += if `keep`.
INLINE void multiply(float *sums, const Words *lefts, local const float4 *rights, int keep, local Words *exchange) {
{% if profile.inline_ptx %}
    // 128-byte swizzle, and 1,024 bytes from one group of eight columns to the next.
    const ulong descriptor = 0x4000004000010000ul | ((uint)(ulong)rights & 0x3ffff) >> 4;
    asm volatile("{{ defer[0] }} { .reg .pred keep, always; .reg .b64 at;\n"
        "setp.ne.b32 keep, %{{ count + 1 }}, 0; setp.eq.b32 always, 0, 0; wgmma.fence.sync.aligned;\n"
{% for late in ([true, false] if arithmetic == "fp32" else [false]) %}
{% set is_first = loop.first %}
{% for pair in range(chunks * words // 2) if (kinds[pair % (words // 2)] == "bf16") == late %}
{% set kind, first = kinds[pair % (words // 2)], count + 2 + 4 * pair %}
        "add.s64 at, %{{ count }}, {{ pair // 4 * 8 * tile.columns + pair % 4 * 2 }};\n"
        "wgmma.mma_async.sync.aligned.m64n{{ tile.columns }}k{{ 8 if kind == "tf32" else 16 }}.f32.{{ kind }}.{{ kind }} "
        "{ {% for i in range(count) %}%{{ i }}{{ ", " if not loop.last }}{% endfor %} }, "
        "{ %{{ first }}, %{{ first + 1 }}, %{{ first + 2 }}, %{{ first + 3 }} }, at, {{ "keep" if is_first and loop.first else "always" }}, 1, 1{{ ", 0" if kind != "tf32" }};\n"
{% endfor %}
{% endfor %}
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; } {{ defer[1] }}"
        : {% for i in range(count) %}"+f"(sums[{{ i }}]){{ ", " if not loop.last }}{% endfor %}

        : "l"(descriptor), "r"(keep){% for chunk in range(chunks) %}{% for w in range(words) %},
          "r"(lefts[{{ 2 * chunk }}].at[{{ w }}]), "r"(lefts[{{ 2 * chunk + 1 }}].at[{{ w }}]){% endfor %}{% endfor %}

        : "memory");
{% else %}
    const int item = get_local_id(0);
    for (int i = 0; i < {{ 2 * chunks }}; i++) exchange[i * {{ group_size }} + item] = lefts[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = 0; i < {{ count }}; i++) {
        const int column = i / 4 * 8 + item % 4 * 2 + i % 2;
        float sum = keep ? sums[i] : 0;
        for (int piece = 0; piece < {{ chunks * words }}; piece++) {
            local const Words *row = exchange + (piece / {{ words }} * 2 + i / 2 % 2) * {{ group_size }} + (item & ~3);
            local const uint *words = (local const uint *)(rights + PIECE(column, piece));
            float part = 0;
            for (int quad = 0; quad < 4; quad++) part += word_product(piece % {{ words }}, row[quad].at[piece % {{ words }}], words[quad]);
            sum += part;
        }
        sums[i] = sum;
    }
{% endif %}
}

INLINE void meet(bool is_due) {
{% if profile.inline_ptx %}
    if (is_due) asm volatile("bar.sync 1, {{ group_size }};" ::: "memory");
{% else %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}

// Each four warps compute 64 rows, and in turn prepare a step's operands and multiply them. Where there are two such
// sets, one meets the barrier before it multiplies and the other after, so the tensor cores always have work.
KERNEL {
    local float4 shared[RESULT_QUADS > {{ 2 * stage_quads }} ? RESULT_QUADS : {{ 2 * stage_quads }}] __attribute__((aligned(1024)));
    local int arrived;
    EXCHANGE({{ 2 * chunks }});
    FIND_TILE;
    const int row = item / 32 * 16 + g, lead = item / 128;
    {{ left.type }} next_left[{{ 2 * chunks }}];
    {{ right.type }} next_right[{{ turns }}];
    float sums[{{ count }}];
    {{ sum_type }} totals[{{ count }}];
    EACH_SUM sums[i] = 0, totals[i] = 0;

    FETCH_RIGHT(first_step)
    FETCH_LEFT(first_step)
{% if tile.rows > 64 %}
    if (lead) {
        SHARE_RIGHT(first_step)
        FETCH_RIGHT(first_step + 1)
    }
    meet(lead);
{% endif %}
    NO_UNROLL for (int step = first_step; step < last_step; step++) {
        SHARE_RIGHT(step + lead)
        FETCH_RIGHT(step + lead + 1)
        Words lefts[{{ 2 * chunks }}];
        UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++) lefts[i] = left_words(LEFT_QUAD(step), next_left[i]);
{% if left.is_half %}
        // The assembler mixes up the registers of `wgmma` if its operands are mere copies. This zero is unknown to it.
        UNROLL for (int i = 0; i < {{ 2 * chunks * words }}; i++) lefts[i / {{ words }}].at[i % {{ words }}] ^= get_group_id(1);
{% endif %}
        FETCH_LEFT(step + 1)
{% if run_steps == 1 %}
        // Always 0, but if the assembler knew, it would copy the sums in order to add them during the next product.
        const int in_run = get_group_id(1);
{% else %}
        const int in_run = {{ "(step - first_step) %% %d" % run_steps if run_steps else 1 }};
{% endif %}
{% if run_steps %}
        if (in_run == 0) EACH_SUM totals[i] += convert_{{ sum_type }}(sums[i]);
{% endif %}
        meet(!lead);
        multiply(sums, lefts, STAGE(step), in_run, exchange);
        meet(lead);
    }
    meet(!lead);

    EACH_SUM totals[i] += convert_{{ sum_type }}(sums[i]);
    UNROLL for (int i = 0; i < {{ count }}; i += 4)
        deposit(shared, row, 2 * i + 2 * t, ({{ sum_type }}4)(totals[i], totals[i + 1], totals[i + 2], totals[i + 3]));
    finish(ARGS, shared, &arrived);
}
{% endblock %}
