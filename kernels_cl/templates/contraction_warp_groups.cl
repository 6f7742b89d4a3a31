{% extends "contraction_tensor.cl" %}
{% block steps %}
{% set chunks, count, warps = tile.depth // 16, tile.columns // 2, group_size // 32 %}
{% set planes = chunks * words // 8 %}
{% set stage_quads = 8 * tile.columns * planes %}
{% set ring_quads = stages * stage_quads + left_stages * tile.rows * tile.depth * left.itemsize // 16 %}
{% include "async_copy.cl" %}
{% from "async_copy.cl" import small_copy with context %}

{% include "warp_group_product.cl" %}

#define EACH_SUM UNROLL for (int i = 0; i < {{ count }}; i++)
#define EACH_LEFT UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++)
#define STAGE(turn) (rights + (turn) % {{ stages }} * {{ stage_quads }})

// Each warp has its own ring for its 16 rows. Chunks change places from row to row, so that reads miss each other's banks.
#define LEFT_AT(turn, row, quad) (lefts + ((turn) % {{ left_stages }} * 16 + (row)) * {{ 4 * chunks }} + \
    ((quad) ^ (row) * {{ chunks }} / {{ [8 // left.itemsize, chunks] | max }} % {{ chunks }} * 4))
{% set span = left_copy.quads if left_copy else 1 %}
{% set across = [4 * chunks // span, 8 if left_copy else 4] | min %}
{% if left_copy %}
{{ small_copy("copy_left", buffer(left_copy.buffer), 4 * span * left.itemsize) }}
{% endif %}
INLINE void feed_left(PARAMS, local {{ left.type }} *lefts, int batch, int first_row, int step, uint turn) {
    UNROLL for (int i = 0; i < {{ 2 * chunks // span }}; i++) {
        const uint row = get_local_id(0) % 32 / {{ across }} + i % {{ across // 2 }} * {{ 32 // across }};
        const uint unit = get_local_id(0) % {{ across }} + i / {{ across // 2 }} * {{ across }};
{% if left_copy %}
        const bool present = has_left(ARGS, batch, first_row + row, step, unit);
        copy_left(ARGS, LEFT_AT(turn, row, unit * {{ span }}), locate_left(ARGS, batch, first_row + row, step, unit), present);
{% else %}
        *LEFT_AT(turn, row, unit) = fetch_left(ARGS, batch, first_row + row, step, unit);
{% endif %}
    }
}
#define FEED_LEFT(turn) { \
    if ((turn) < turns) feed_left(ARGS, lefts, batch, first_row + 16 * warp, first_step + (turn), turn); \
    END_COPIES; }
#define READ_LEFT(turn) { \
    AWAIT_COPIES({{ left_stages - 1 }}); \
    EACH_LEFT next_left[i] = *LEFT_AT(turn, g + i % 2 * 8, i / 2 * 4 + t); }

{% if right_copy %}
// The weights were packed as words, so the first warp only has to ask for them.
#define FEED_RIGHT(turn) if (warp == 0) UNROLL for (int plane = 0; plane < {{ planes }}; plane++) \
    copy_block(STAGE(turn) + plane * {{ 8 * tile.columns }}, \
               {{ buffer(right_copy) }} + locate_right(ARGS, batch, first_column / 8, (first_step + (turn)) * {{ planes }} + plane), \
               {{ 8 * tile.columns }}, filled + (turn) % {{ stages }});
{% else %}
{% set jobs = tile.columns // 8 * chunks %}
// A job is a warp's share of the right operand: one chunk of eight columns.
#define EACH_JOB UNROLL for (int i = 0; i < {{ -(-jobs // warps) }}; i++) { \
    const int job = warp + i * {{ warps }}, column = job / {{ chunks }} * 8, chunk = job % {{ chunks }}; \
    if ({{ "job >= %d" % jobs if jobs % warps else "false" }}) break;
#define RIGHT_QUAD(turn) ARGS, batch, first_column + column + g, first_step + (turn), 4 * chunk + t
#define FETCH_RIGHT(turn) if ((turn) < turns) EACH_JOB next_right[i] = fetch_right(RIGHT_QUAD(turn)); }
// Publishing waits for every load in flight. Fetches start just after it, and the branch keeps them there.
#define FEED_RIGHT(turn) if ((turn) < turns) { \
    EACH_JOB share(STAGE(turn), column, chunk, right_words(RIGHT_QUAD(turn), next_right[i])); } \
    PUBLISH; \
    arrive(filled + (turn) % {{ stages }}); } \
    FETCH_RIGHT((turn) + 1)
{% endif %}

// Each four warps compute 64 rows. Operands arrive in rings several steps ahead, and are asked for while a product runs.
KERNEL {
    local float4 shared[RESULT_QUADS > {{ ring_quads }} ? RESULT_QUADS : {{ ring_quads }}] __attribute__((aligned(128)));
    local ulong filled[{{ stages }}], emptied[{{ stages }}];
    local int arrived;
    EXCHANGE({{ 2 * chunks }});
    FIND_TILE;
    const uint warp = item / 32, turns = max(last_step - first_step, 0);
    local float4 *rights = shared;
    local {{ left.type }} *lefts = (local {{ left.type }} *)(shared + {{ stages * stage_quads }}) + warp * {{ left_stages * 64 * chunks }};
    {{ left.type }} next_left[{{ 2 * chunks }}];
    float sums[{{ count }}];
    {{ sum_type }} totals[{{ count }}];
    EACH_SUM sums[i] = 0, totals[i] = 0;

    if (item < {{ stages }}) {
        make_gate(filled + item, {{ planes if right_copy else warps }});
        make_gate(emptied + item, {{ warps }});
        PUBLISH;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% if right_copy %}
    NO_UNROLL for (uint turn = 0; turn < min(turns, {{ stages }}u); turn++) FEED_RIGHT(turn)
{% else %}
    {{ right.type }} next_right[{{ -(-jobs // warps) }}];
    FETCH_RIGHT(0)
{% endif %}
    NO_UNROLL for (uint turn = 0; turn < {{ left_stages }}; turn++) FEED_LEFT(turn)
{% if not right_copy %}
    FEED_RIGHT(0)
{% endif %}
{% if reads_ahead %}
    READ_LEFT(0)
{% endif %}
    NO_UNROLL for (uint turn = 0; turn < turns; turn++) {
{% if not reads_ahead %}
        READ_LEFT(turn)
{% endif %}
        Words words[{{ 2 * chunks }}];
        EACH_LEFT words[i] = left_words(ARGS, batch, first_row + 16 * warp + g + i % 2 * 8, first_step + turn, i / 2 * 4 + t, next_left[i]);
{% if left.is_half %}
        // The assembler mixes up the registers of `wgmma` if its operands are mere copies. This zero is unknown to it.
        UNROLL for (int i = 0; i < {{ 2 * chunks * words }}; i++) words[i / {{ words }}].at[i % {{ words }}] ^= get_group_id(1);
{% endif %}
{% if run_steps == 1 %}
        // Always 0, but if the assembler knew, it would copy the sums in order to add them during the next product.
        const int in_run = get_group_id(1);
{% else %}
        const int in_run = {{ "turn %% %d" % run_steps if run_steps else 1 }};
{% endif %}
{% if run_steps %}
        if (in_run == 0) EACH_SUM totals[i] += convert_{{ sum_type }}(sums[i]);
{% endif %}
        await(filled + turn % {{ stages }}, turn / {{ stages }});
        start_product(sums, words, STAGE(turn), in_run, exchange);
{% if not right_copy %}
        // Every warp has filled this turn's stage, so none still reads the one from two turns ago.
        FEED_RIGHT(turn + 1)
{% endif %}
        FEED_LEFT(turn + {{ left_stages }})
{% if reads_ahead %}
        READ_LEFT(turn + 1)
{% endif %}
{% if right_copy %}
        if (turn > 0 && turn + {{ stages - 1 }} < turns) {
            if ({{ "warp == 0" if profile.inline_ptx else "true" }}) await(emptied + (turn - 1) % {{ stages }}, (turn - 1) / {{ stages }});
            FEED_RIGHT(turn + {{ stages - 1 }})
        }
{% endif %}
        await_product(sums);
{% if right_copy %}
        arrive(emptied + turn % {{ stages }});
{% endif %}
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    EACH_SUM totals[i] += convert_{{ sum_type }}(sums[i]);
    UNROLL for (int i = 0; i < {{ count }}; i += 4)
        deposit(shared, 16 * warp + g, 2 * i + 2 * t, ({{ sum_type }}4)(totals[i], totals[i + 1], totals[i + 2], totals[i + 3]));
    finish(ARGS, shared, &arrived);
}
{% endblock %}
