{% extends "backends/nvidia/matmul_base.cl" %}
{% block mainloop %}
{% set chunks, count, warps = tile.K // 16, tile.N // 2, tile.M // 16 %}
{% set planes = chunks * words // 8 %}
{% set stage_quads = 8 * tile.N * planes %}
{% set pipeline_quads = stages * stage_quads + left_stages * tile.M * tile.K * left.itemsize // 16 %}
{% set left_stays = in_order and producers %}
{% include "backends/nvidia/async_copy.cl" %}
{% from "backends/nvidia/async_copy.cl" import small_copy with context %}

{% import "backends/nvidia/wgmma.cl" as wgmma with context %}
{{ wgmma }}
{{ wgmma.wgmma_product("product", tile.N, chunks, tile.M if left_stays else 0) }}
#define EACH_ACC UNROLL for (int i = 0; i < {{ count }}; i++)
#define EACH_LEFT UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++)
#define STAGE(slot) (shared + (slot) * {{ stage_quads }})

{% if in_order %}
// Halves lie as wgmma can read them. In registers, it wants two k from each half of a chunk.
#define LEFT_AT(warp, slot, row, quad) ((local ulong *)STAGE({{ stages }}) + \
    (((slot) * {{ planes }} + (quad) / 16) * {{ tile.M }} + 16 * (warp) + (row)) * 16 + ((quad) % 16 ^ (row) % 8 * 2))
#define LEFT_WORD(slot, k) ((local uint *)LEFT_AT(warp, slot, g + i % 2 * 8, i / 2 * 4 + (k) / 4))[t]
#define READ_LEFT(slot) EACH_LEFT next_left[i] = upsample(LEFT_WORD(slot, 8), LEFT_WORD(slot, 0))
{% else %}
// Each warp has its own stages for its 16 rows. Chunks are swizzled by row, to avoid bank conflicts.
#define LEFT_AT(warp, slot, row, quad) ((local {{ left.type }} *)STAGE({{ stages }}) + \
    ((slot) * {{ tile.M }} + 16 * (warp) + (row)) * {{ 4 * chunks }} + \
    ((quad) ^ (row) * {{ chunks }} / {{ [8 // left.itemsize, chunks] | max }} % {{ chunks }} * 4))
#define READ_LEFT(slot) EACH_LEFT next_left[i] = *LEFT_AT(warp, slot, g + i % 2 * 8, i / 2 * 4 + t)
{% endif %}
{% if tensor_map %}
{% include "backends/nvidia/tensor_map.cl" %}
{% endif %}
{% set span = left_copy.quads if left_copy else 1 %}
{% set across = [4 * chunks // span, 8 if left_copy else 4] | min %}
{% if left_copy %}
{{ small_copy("copy_left", buffer(left_copy.buffer), 4 * span * left.itemsize) }}
{% endif %}
INLINE void load_left(PARAMS, local float4 *shared, uint slot, int batch, int first_row, int k_tile, uint warp) {
    UNROLL for (int i = 0; i < {{ 2 * chunks // span }}; i++) {
        const uint row = get_local_id(0) % 32 / {{ across }} + i % {{ across // 2 }} * {{ 32 // across }};
        const uint unit = get_local_id(0) % {{ across }} + i / {{ across // 2 }} * {{ across }};
#define LEFT_UNIT ARGS, batch, first_row + 16 * warp + row, k_tile, unit
{% if left_copy %}
        copy_left(ARGS, LEFT_AT(warp, slot, row, unit * {{ span }}), locate_left(LEFT_UNIT), has_left(LEFT_UNIT));
{% else %}
        *LEFT_AT(warp, slot, row, unit) = fetch_left(LEFT_UNIT);
{% endif %}
    }
}
#define LOAD_LEFT(slot, iteration) { \
    if ((iteration) < iterations) load_left(ARGS, shared, slot, batch, first_row, first_k_tile + (iteration), warp); \
    END_COPIES; }

{% if right_copy %}
// The weights were prepacked as MMA fragments, so a bulk copy fetches them.
#define LOAD_RIGHT(slot, iteration) UNROLL for (int plane = 0; plane < {{ planes }}; plane++) \
    copy_block(STAGE(slot) + plane * {{ 8 * tile.N }}, \
               {{ buffer(right_copy) }} + locate_right(ARGS, batch, first_column / 8, (first_k_tile + (iteration)) * {{ planes }} + plane), \
               {{ 8 * tile.N }}, full + (slot));
{% else %}
{% set jobs = tile.N // 8 * chunks %}
// A job is a warp's share of the right operand: one chunk of eight columns.
#define EACH_JOB UNROLL for (int i = 0; i < {{ -(-jobs // warps) }}; i++) { \
    const int job = warp + i * {{ warps }}, column = job / {{ chunks }} * 8, chunk = job % {{ chunks }}; \
    if ({{ "job >= %d" % jobs if jobs % warps else "false" }}) break;
#define RIGHT_QUAD(iteration) ARGS, batch, first_column + column + g, first_k_tile + (iteration), 4 * chunk + t
#define FETCH_RIGHT(iteration) if ((iteration) < iterations) EACH_JOB next_right[i] = fetch_right(RIGHT_QUAD(iteration)); }
// Publishing waits for every load in flight. Fetches start just after it, and the branch keeps them there.
#define LOAD_RIGHT(slot, iteration) if ((iteration) < iterations) { \
    EACH_JOB stage_fragment(STAGE(slot), {{ tile.N }}, column, chunk, right_fragment(RIGHT_QUAD(iteration), next_right[i])); } \
    PUBLISH; \
    arrive(full + (slot)); } \
    FETCH_RIGHT((iteration) + 1)
{% endif %}

// Each warp group computes 64 rows. Operands arrive through pipeline stages, several k-tiles ahead.
KERNEL {
    local float4 shared[RESULT_QUADS > {{ pipeline_quads }} ? RESULT_QUADS : {{ pipeline_quads }}] __attribute__((aligned({{ 1024 if in_order else 128 }})));
    local ulong full[{{ stages }}], empty[{{ stages }}];
    local int arrived;
{% if tensor_map %}
    local uint draft[32] __attribute__((aligned(128)));
{% endif %}
    EXCHANGE({{ 2 * chunks }});
    FIND_TILE;
    const uint warp = item / 32, iterations = max(last_k_tile - first_k_tile, 0);
    PipelineState place = {0, 0};
    if (item < {{ stages }}) {
        init_mbarrier(full + item, {{ 2 * planes if tensor_map else planes + 128 if producers else planes if right_copy else warps }});
        init_mbarrier(empty + item, {{ warps }});
        PUBLISH_MBARRIERS;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
{% if producers %}
    // Four producer warps only fill the stages, and leave most of their registers to the consumers.
    if (warp >= {{ warps }}) {
        asm volatile("{{ defer[0] }} setmaxnreg.dec.sync.aligned.u32 {{ producers.registers }}; {{ defer[1] }}");
{% if tensor_map %}
        if (warp > {{ warps + 1 }}) return;
        global void *map = warp > {{ warps }} ? describe_left(ARGS, draft) : 0;
{% endif %}
        NO_UNROLL for (uint iteration = 0; iteration < iterations; iteration++, place = after(place, {{ stages }})) {
            if (iteration >= {{ stages }}) await(empty, (PipelineState){place.slot, place.phase ^ 1});
            if (warp == {{ warps }}) LOAD_RIGHT(place.slot, iteration)
{% if tensor_map %}
            if (warp > {{ warps }}) UNROLL for (int plane = 0; plane < {{ planes }}; plane++)
                copy_plane(LEFT_AT(0, place.slot, 0, 16 * plane), map, (first_k_tile + iteration) * {{ tile.K }} + 64 * plane, first_row, full + place.slot);
{% else %}
            UNROLL for (int set = 0; set < {{ warps // 4 }}; set++)
                load_left(ARGS, shared, place.slot, batch, first_row, first_k_tile + iteration, warp % 4 + 4 * set);
            asm volatile("{{ "cp.async.mbarrier.arrive.noinc.shared.b64" if left_copy else "mbarrier.arrive.shared.b64 _," }} [%0];"
                :: LOCAL_ADDRESS(full + place.slot) : "memory");
{% endif %}
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
        return;
    }
    asm volatile("{{ defer[0] }} setmaxnreg.inc.sync.aligned.u32 {{ producers.consumer_registers }}; {{ defer[1] }}");
#define TAKE_LEFT(place, left_place) { await(full, place); READ_LEFT(place.slot); }
{% else %}
#define TAKE_LEFT(place, left_place) { AWAIT_COPIES({{ left_stages - 1 }}); READ_LEFT(left_place.slot); }
{% if right_copy %}
    if (warp == 0) NO_UNROLL for (uint iteration = 0; iteration < min(iterations, {{ stages }}u); iteration++) LOAD_RIGHT(iteration, iteration)
{% else %}
    {{ right.type }} next_right[{{ -(-jobs // warps) }}];
    FETCH_RIGHT(0)
{% endif %}
    NO_UNROLL for (uint iteration = 0; iteration < {{ left_stages }}; iteration++) LOAD_LEFT(iteration, iteration)
{% if not right_copy %}
    LOAD_RIGHT(0, 0)
{% endif %}
{% endif %}

    {{ left.type }} next_left[{{ 2 * chunks }}];
    float acc[{{ count }}];
    {{ sum_type }} total_acc[{{ count }}];
    EACH_ACC acc[i] = 0, total_acc[i] = 0;
    PipelineState left_place = place, before = place;
{% if left_stays %}
    // With no operand in registers, one k-tile's products are queued behind the last one's.
    NO_UNROLL for (uint iteration = 0; iteration < iterations; iteration++, before = place, place = after(place, {{ stages }})) {
        await(full, place);
{% if not tensor_map %}
        PUBLISH;
{% endif %}
        start_product(acc, LEFT_AT(warp & ~3u, place.slot, 0, 0), STAGE(place.slot), 1, exchange);
        asm volatile("{{ defer[0] }} wgmma.wait_group.sync.aligned 1; {{ defer[1] }}" ::: "memory");
        if (iteration > 0) arrive(empty + before.slot);
    }
    await_product(acc);
{% else %}
{% if reads_ahead %}
    if (iterations > 0) TAKE_LEFT(place, left_place)
{% endif %}
    NO_UNROLL for (uint iteration = 0; iteration < iterations; iteration++) {
        const PipelineState next = after(place, {{ stages }}), next_left_place = after(left_place, {{ left_stages }});
{% if not reads_ahead %}
        TAKE_LEFT(place, left_place)
{% endif %}
        Fragment words[{{ 2 * chunks }}];
        EACH_LEFT words[i] = left_fragment(ARGS, batch, first_row + 16 * warp + g + i % 2 * 8, first_k_tile + iteration, i / 2 * 4 + t, next_left[i]);
{% if left.is_half %}
        // ptxas misallocates wgmma's operands if they are plain copies of loads. An XOR with a run-time zero prevents that.
        UNROLL for (int i = 0; i < {{ 2 * chunks * words }}; i++) words[i / {{ words }}].at[i % {{ words }}] ^= get_group_id(1);
{% endif %}
{% if flush_every == 1 %}
        // A run-time zero: given a constant, ptxas would copy the accumulators to add them during the next wgmma.
        const int in_run = get_group_id(1);
{% else %}
        const int in_run = {{ "iteration %% %d" % flush_every if flush_every else 1 }};
{% endif %}
{% if flush_every %}
        if (in_run == 0) EACH_ACC total_acc[i] += convert_{{ sum_type }}(acc[i]);
{% endif %}
{% if not producers %}
        await(full, place);
{% endif %}
        start_product(acc, words, STAGE(place.slot), in_run, exchange);
{% if not right_copy %}
        // Every warp has filled this iteration's stage, so none still reads the one from two iterations ago.
        LOAD_RIGHT(next.slot, iteration + 1)
{% endif %}
{% if not producers %}
        LOAD_LEFT(left_place.slot, iteration + {{ left_stages }})
{% endif %}
{% if reads_ahead %}
        if (iteration + 1 < iterations) TAKE_LEFT(next, next_left_place)
{% endif %}
{% if right_copy and not producers %}
        if ({{ "warp == 0 && " if profile.inline_ptx }}iteration > 0 && iteration + {{ stages - 1 }} < iterations) {
            await(empty, before);
            if (warp == 0) LOAD_RIGHT(before.slot, iteration + {{ stages - 1 }})
        }
{% endif %}
        await_product(acc);
{% if right_copy %}
        arrive(empty + place.slot);
{% endif %}
        before = place, place = next, left_place = next_left_place;
    }
{% endif %}
    barrier(CLK_LOCAL_MEM_FENCE);

    EACH_ACC total_acc[i] += convert_{{ sum_type }}(acc[i]);
    UNROLL for (int i = 0; i < {{ count }}; i += 4)
        deposit(shared, 16 * warp + g, 2 * i + 2 * t, ({{ sum_type }}4)(total_acc[i], total_acc[i + 1], total_acc[i + 2], total_acc[i + 3]));
    finish(ARGS, shared, &arrived);
}
{% endblock %}
