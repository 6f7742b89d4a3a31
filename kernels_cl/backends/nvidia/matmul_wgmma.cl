{% extends "backends/nvidia/matmul_base.cl" %}
{% block steps %}
{% set chunks, count, warps = tile.depth // 16, tile.columns // 2, tile.rows // 16 %}
{% set planes = chunks * words // 8 %}
{% set stage_quads = 8 * tile.columns * planes %}
{% set ring_quads = stages * stage_quads + left_stages * tile.rows * tile.depth * left.itemsize // 16 %}
{% include "backends/nvidia/async_copy.cl" %}
{% from "backends/nvidia/async_copy.cl" import small_copy with context %}

{% import "backends/nvidia/wgmma.cl" as wgmma with context %}
{{ wgmma }}
{{ wgmma.warp_group_product("product", tile.columns, chunks) }}
#define EACH_SUM UNROLL for (int i = 0; i < {{ count }}; i++)
#define EACH_LEFT UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++)
#define STAGE(slot) (shared + (slot) * {{ stage_quads }})

// Each warp has its own ring for its 16 rows. Chunks change places from row to row, so that reads miss each other's banks.
#define LEFT_AT(warp, slot, row, quad) ((local {{ left.type }} *)STAGE({{ stages }}) + \
    ((slot) * {{ tile.rows }} + 16 * (warp) + (row)) * {{ 4 * chunks }} + \
    ((quad) ^ (row) * {{ chunks }} / {{ [8 // left.itemsize, chunks] | max }} % {{ chunks }} * 4))
#define READ_LEFT(slot) EACH_LEFT next_left[i] = *LEFT_AT(warp, slot, g + i % 2 * 8, i / 2 * 4 + t)
{% set span = left_copy.quads if left_copy else 1 %}
{% set across = [4 * chunks // span, 8 if left_copy else 4] | min %}
{% if left_copy %}
{{ small_copy("copy_left", buffer(left_copy.buffer), 4 * span * left.itemsize) }}
{% endif %}
INLINE void feed_left(PARAMS, local float4 *shared, uint slot, int batch, int first_row, int step, uint warp) {
    UNROLL for (int i = 0; i < {{ 2 * chunks // span }}; i++) {
        const uint row = get_local_id(0) % 32 / {{ across }} + i % {{ across // 2 }} * {{ 32 // across }};
        const uint unit = get_local_id(0) % {{ across }} + i / {{ across // 2 }} * {{ across }};
#define LEFT_UNIT ARGS, batch, first_row + 16 * warp + row, step, unit
{% if left_copy %}
        copy_left(ARGS, LEFT_AT(warp, slot, row, unit * {{ span }}), locate_left(LEFT_UNIT), has_left(LEFT_UNIT));
{% else %}
        *LEFT_AT(warp, slot, row, unit) = fetch_left(LEFT_UNIT);
{% endif %}
    }
}
#define FEED_LEFT(slot, turn) { \
    if ((turn) < turns) feed_left(ARGS, shared, slot, batch, first_row, first_step + (turn), warp); \
    END_COPIES; }

{% if right_copy %}
// The weights were packed as words, so a warp only has to ask for them.
#define FEED_RIGHT(slot, turn) UNROLL for (int plane = 0; plane < {{ planes }}; plane++) \
    copy_block(STAGE(slot) + plane * {{ 8 * tile.columns }}, \
               {{ buffer(right_copy) }} + locate_right(ARGS, batch, first_column / 8, (first_step + (turn)) * {{ planes }} + plane), \
               {{ 8 * tile.columns }}, filled + (slot));
{% else %}
{% set jobs = tile.columns // 8 * chunks %}
// A job is a warp's share of the right operand: one chunk of eight columns.
#define EACH_JOB UNROLL for (int i = 0; i < {{ -(-jobs // warps) }}; i++) { \
    const int job = warp + i * {{ warps }}, column = job / {{ chunks }} * 8, chunk = job % {{ chunks }}; \
    if ({{ "job >= %d" % jobs if jobs % warps else "false" }}) break;
#define RIGHT_QUAD(turn) ARGS, batch, first_column + column + g, first_step + (turn), 4 * chunk + t
#define FETCH_RIGHT(turn) if ((turn) < turns) EACH_JOB next_right[i] = fetch_right(RIGHT_QUAD(turn)); }
// Publishing waits for every load in flight. Fetches start just after it, and the branch keeps them there.
#define FEED_RIGHT(slot, turn) if ((turn) < turns) { \
    EACH_JOB share(STAGE(slot), {{ tile.columns }}, column, chunk, right_words(RIGHT_QUAD(turn), next_right[i])); } \
    PUBLISH; \
    arrive(filled + (slot)); } \
    FETCH_RIGHT((turn) + 1)
{% endif %}

// Each four warps compute 64 rows. Operands arrive in rings, several steps ahead.
KERNEL {
    local float4 shared[RESULT_QUADS > {{ ring_quads }} ? RESULT_QUADS : {{ ring_quads }}] __attribute__((aligned(128)));
    local ulong filled[{{ stages }}], emptied[{{ stages }}];
    local int arrived;
    EXCHANGE({{ 2 * chunks }});
    FIND_TILE;
    const uint warp = item / 32, turns = max(last_step - first_step, 0);
    Place place = {0, 0};
    if (item < {{ stages }}) {
        make_gate(filled + item, {{ planes + 128 if feeders else planes if right_copy else warps }});
        make_gate(emptied + item, {{ warps }});
        PUBLISH_GATES;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% if feeders %}
    // Four more warps only fill the rings, and leave most of their registers to the others.
    if (warp >= {{ warps }}) {
        asm volatile("{{ defer[0] }} setmaxnreg.dec.sync.aligned.u32 {{ feeders.registers }}; {{ defer[1] }}");
        NO_UNROLL for (uint turn = 0; turn < turns; turn++, place = after(place, {{ stages }})) {
            if (turn >= {{ stages }}) await(emptied, (Place){place.slot, place.lap ^ 1});
            if (warp == {{ warps }}) FEED_RIGHT(place.slot, turn)
            UNROLL for (int set = 0; set < {{ warps // 4 }}; set++)
                feed_left(ARGS, shared, place.slot, batch, first_row, first_step + turn, warp % 4 + 4 * set);
            asm volatile("{{ "cp.async.mbarrier.arrive.noinc.shared.b64" if left_copy else "mbarrier.arrive.shared.b64 _," }} [%0];"
                :: LOCAL_ADDRESS(filled + place.slot) : "memory");
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        return;
    }
    asm volatile("{{ defer[0] }} setmaxnreg.inc.sync.aligned.u32 {{ feeders.others_registers }}; {{ defer[1] }}");
#define TAKE_LEFT(place, left_place) { await(filled, place); READ_LEFT(place.slot); }
{% else %}
#define TAKE_LEFT(place, left_place) { AWAIT_COPIES({{ left_stages - 1 }}); READ_LEFT(left_place.slot); }
{% if right_copy %}
    if (warp == 0) NO_UNROLL for (uint turn = 0; turn < min(turns, {{ stages }}u); turn++) FEED_RIGHT(turn, turn)
{% else %}
    {{ right.type }} next_right[{{ -(-jobs // warps) }}];
    FETCH_RIGHT(0)
{% endif %}
    NO_UNROLL for (uint turn = 0; turn < {{ left_stages }}; turn++) FEED_LEFT(turn, turn)
{% if not right_copy %}
    FEED_RIGHT(0, 0)
{% endif %}
{% endif %}

    {{ left.type }} next_left[{{ 2 * chunks }}];
    float sums[{{ count }}];
    {{ sum_type }} totals[{{ count }}];
    EACH_SUM sums[i] = 0, totals[i] = 0;
    Place left_place = place, before = place;
{% if reads_ahead %}
    if (turns > 0) TAKE_LEFT(place, left_place)
{% endif %}
    NO_UNROLL for (uint turn = 0; turn < turns; turn++) {
        const Place next = after(place, {{ stages }}), next_left_place = after(left_place, {{ left_stages }});
{% if not reads_ahead %}
        TAKE_LEFT(place, left_place)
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
{% if not feeders %}
        await(filled, place);
{% endif %}
        start_product(sums, words, STAGE(place.slot), in_run, exchange);
{% if not right_copy %}
        // Every warp has filled this turn's stage, so none still reads the one from two turns ago.
        FEED_RIGHT(next.slot, turn + 1)
{% endif %}
{% if not feeders %}
        FEED_LEFT(left_place.slot, turn + {{ left_stages }})
{% endif %}
{% if reads_ahead %}
        if (turn + 1 < turns) TAKE_LEFT(next, next_left_place)
{% endif %}
{% if right_copy and not feeders %}
        if ({{ "warp == 0 && " if profile.inline_ptx }}turn > 0 && turn + {{ stages - 1 }} < turns) {
            await(emptied, before);
            if (warp == 0) FEED_RIGHT(before.slot, turn + {{ stages - 1 }})
        }
{% endif %}
        await_product(sums);
{% if right_copy %}
        arrive(emptied + place.slot);
{% endif %}
        before = place, place = next, left_place = next_left_place;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    EACH_SUM totals[i] += convert_{{ sum_type }}(sums[i]);
    UNROLL for (int i = 0; i < {{ count }}; i += 4)
        deposit(shared, 16 * warp + g, 2 * i + 2 * t, ({{ sum_type }}4)(totals[i], totals[i + 1], totals[i + 2], totals[i + 3]));
    finish(ARGS, shared, &arrived);
}
{% endblock %}
