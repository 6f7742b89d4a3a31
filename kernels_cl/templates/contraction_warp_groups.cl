{% extends "contraction_tensor.cl" %}
{% block steps %}
{% set chunks, count = tile.depth // 16, tile.columns // 2 %}
{% set stage_quads = tile.columns * chunks * words %}
{% set jobs = tile.columns * chunks %}
{% set turns = -(-jobs // group_size) %}
// The right operand lies in local memory as `wgmma` wants it: for each column 128 bytes in pieces of four words,
// one word from each quad of a chunk, with the pieces swizzled by the column. Further pieces go in further planes.
#define PIECE(column, piece) ((piece) / 8 * {{ 8 * tile.columns }} + (column) * 8 + ((piece) % 8 ^ (column) % 8))
#define EACH_SUM UNROLL for (int i = 0; i < {{ count }}; i++)
#define EACH_JOB UNROLL for (int turn = 0; turn < {{ turns }}; turn++) { \
    const int job = item + turn * {{ group_size }}, column = job % {{ tile.columns }}, chunk = job / {{ tile.columns }}; \
    if ({{ "job >= %d" % jobs if jobs % group_size else "false" }}) break;
#define FETCH_RIGHT(step) EACH_JOB \
    UNROLL for (int quad = 0; quad < 4; quad++) next_right[turn][quad] = right(ARGS, batch, first_column + column, step, 4 * chunk + quad); }
#define FETCH_LEFT(step) \
    UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++) next_left[i] = left(ARGS, batch, first_row + row + i % 2 * 8, step, i / 2 * 4 + t);
#define SHARE_RIGHT(stage) EACH_JOB \
    Words quads[4]; \
    UNROLL for (int quad = 0; quad < 4; quad++) quads[quad] = to_words(next_right[turn][quad], false); \
    UNROLL for (int w = 0; w < {{ words }}; w++) \
        ((local uint4 *)shared)[(stage) * {{ stage_quads }} + PIECE(column, chunk * {{ words }} + w)] = \
            (uint4)(quads[0].at[w], quads[1].at[w], quads[2].at[w], quads[3].at[w]); }

{% set sum_operands %}{% for i in range(count) %}"+f"(sums[{{ i }}]){{ ", " if not loop.last }}{% endfor %}{% endset %}
// Starts sums = lefts * rights, or += if `keep`.
INLINE void start_product(float *sums, const Words *lefts, local const float4 *rights, int keep, local Words *exchange) {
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
        "wgmma.commit_group.sync.aligned; } {{ defer[1] }}"
        : {{ sum_operands }}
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

INLINE void await_product(float *sums) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} wgmma.wait_group.sync.aligned 0; {{ defer[1] }}" : {{ sum_operands }} :: "memory");
{% endif %}
}

INLINE void publish_right(void) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} fence.proxy.async.shared::cta; {{ defer[1] }}" ::: "memory");
{% endif %}
    barrier(CLK_LOCAL_MEM_FENCE);
}

// Each four warps compute 64 rows. While they multiply one step, they share the next and fetch the one after.
// The barrier comes before the wait, so one set of warps can prepare while the other multiplies; that takes a third stage.
{% set stages = [3 if tile.rows > 64 else 2, steps_per_split if steps_per_split is integer else 3] | min %}
KERNEL {
    local float4 shared[RESULT_QUADS > {{ stages * stage_quads }} ? RESULT_QUADS : {{ stages * stage_quads }}] __attribute__((aligned(1024)));
    local int arrived;
    EXCHANGE({{ 2 * chunks }});
    FIND_TILE;
    const int row = item / 32 * 16 + g;
    float4 next_left[{{ 2 * chunks }}], next_right[{{ turns }}][4];
    float sums[{{ count }}];
    {{ sum_type }} totals[{{ count }}];
    EACH_SUM sums[i] = 0, totals[i] = 0;

    if (first_step < last_step) {
        FETCH_RIGHT(first_step)
        FETCH_LEFT(first_step)
        SHARE_RIGHT(0)
    }
    if (first_step + 1 < last_step) FETCH_RIGHT(first_step + 1)
    publish_right();
    int stage = 0;
    NO_UNROLL for (int step = first_step; step < last_step; step++) {
        Words lefts[{{ 2 * chunks }}];
        UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++) lefts[i] = to_words(next_left[i], true);
        const int in_run = {{ "(step - first_step) %% %d" % run_steps if run_steps else 1 }};
        start_product(sums, lefts, shared + stage * {{ stage_quads }}, in_run, exchange);
        stage = stage == {{ stages - 1 }} ? 0 : stage + 1;
        if (step + 1 < last_step) {
            FETCH_LEFT(step + 1)
            SHARE_RIGHT(stage)
        }
        if (step + 2 < last_step) FETCH_RIGHT(step + 2)
{% if tile.rows > 64 %}
        publish_right();
        await_product(sums);
{% else %}
        await_product(sums);
        publish_right();
{% endif %}
{% if run_steps %}
        if (in_run == {{ run_steps - 1 }} || step + 1 == last_step) EACH_SUM totals[i] += convert_{{ sum_type }}(sums[i]);
{% endif %}
    }
{% if tile.rows > 64 %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}

{% set results = "totals" if run_steps else "sums" %}
    UNROLL for (int i = 0; i < {{ count }}; i += 4)
        deposit(shared, row, 2 * i + 2 * t, ({{ sum_type }}4)({% for n in range(4) %}({{ sum_type }}){{ results }}[i + {{ n }}]{{ ", " if not loop.last }}{% endfor %}));
    finish(ARGS, shared, &arrived);
}
{% endblock %}
