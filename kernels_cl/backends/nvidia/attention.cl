{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
{% with M = attention.queries, N = attention.value_dim %}
{% include "codegen/store_quad.cl" %}
{% endwith %}

{% set shares_keys, key_slices = way.operands != "registers", way.key_slices %}
{# Tensor cores truncate as they add, so at fp32 each block's sums are added outside them. #}
{% set adds_outside = attention.arithmetic == "fp32" or not shares_keys %}
{% include "backends/nvidia/key_blocks.cl" %}
{% if shares_keys %}
{% import "backends/nvidia/wgmma.cl" as wgmma with context %}
{% for name, columns, depth in [("keys", 16 * key_chunks, chunks), ("values", 32 * slabs, key_chunks)] %}
{{ wgmma.wgmma_product(name, columns, depth) }}
INLINE void multiply_{{ name }}(local Fragment *exchange, float4 *results, const Fragment *lefts, local const float4 *rights, int keep) {
    float sums[{{ columns // 2 }}];
    UNROLL for (int i = 0; i < {{ columns // 2 }}; i += 4) {
        const float4 four = keep ? results[i / 4] : 0;
        sums[i] = four.x, sums[i + 1] = four.y, sums[i + 2] = four.z, sums[i + 3] = four.w;
    }
    start_{{ name }}(sums, lefts, rights, keep, exchange);
    await_{{ name }}(sums);
    UNROLL for (int i = 0; i < {{ columns // 2 }}; i += 4) results[i / 4] = (float4)(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
}

{% endfor %}
{% if way.operands == "prepacked" %}
{% from "backends/nvidia/bulk_pipeline.cl" import bulk_pipeline with context %}
{{ bulk_pipeline(stages, key_quads + value_quads) }}
{% endif %}
{% else %}
{{ mma("multiply_keys", 1, 2 * key_chunks) }}
{{ mma("multiply_values", 1, 4) }}
{% endif %}
{% from "specs/online_softmax.cl" import online_softmax with context %}
{% if profile.inline_ptx %}
// `ex2` is within 2 ulp. Rounding its argument and flushing subnormals matter only to weights too small to count.
INLINE __attribute__((overloadable)) float power(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * M_LOG2E_F));
    return result;
}
INLINE __attribute__((overloadable)) float2 power(float2 x) { return (float2)(power(x.x), power(x.y)); }
INLINE __attribute__((overloadable)) float4 power(float4 x) { return (float4)(power(x.lo), power(x.hi)); }
{% endif %}
{{ online_softmax(attention, exp="power" if profile.inline_ptx else "exp") }}
{% include "backends/nvidia/shuffle.cl" %}

// Splitting turns infinities and the largest floats into NaN, so what is not finite is computed again, plainly.
INLINE float4 plain_result(PARAMS, int batch, int row, int quad) {
    float largest = -INFINITY, total = 0;
    float4 sum = 0;
    NO_UNROLL for (int at = 0; at < KEYS; at++) {
        float product = 0;
        NO_UNROLL for (int d = 0; d < {{ 4 * chunks }}; d++) product += dot(query(ARGS, batch, row, d), key(ARGS, batch, at, d));
        const float4 scores = score(ARGS, batch, row, at / 4, product);
        const float own = at % 4 == 0 ? scores.x : at % 4 == 1 ? scores.y : at % 4 == 2 ? scores.z : scores.w;
        ADD_KEY(largest, total, &sum, 1, own, value(ARGS, batch, at, quad))
    }
    return NORMALISED(sum, total);
}

// A warp holds 16 rows and walks over the keys {{ 16 * key_chunks }} at a time.
// Keys and columns are dealt out so that each work-item ends up with four neighbours of either, and needs no exchange.
KERNEL {
    EXCHANGE({{ 2 * [chunks, key_chunks] | max if shares_keys else 6 }});
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    const int batch = get_group_id(0) / {{ size(blocks) }};
    // The last queries come first, because they may see the most keys.
    const int group_row = ({{ size(blocks) }} - 1 - get_group_id(0) % {{ size(blocks) }}) * {{ rows }};
{% if attention.visible %}
    const int seen = min(KEYS, visible(ARGS, batch, min(group_row + {{ rows }}, {{ size(attention.queries) }}) - 1));
{% else %}
    const int seen = KEYS;
{% endif %}
    const int first_row = group_row + get_local_id(0) / {{ 32 * key_slices }} * 16 + g;
    const int key_slice = get_local_id(0) / 32 % {{ key_slices }};
    const int rows[2] = {min(first_row, {{ size(attention.queries) }} - 1), min(first_row + 8, {{ size(attention.queries) }} - 1)};
{% if way.operands == "prepacked" %}
    PIPELINE;
    global const float4 *source = (global const float4 *){{ buffer(packed) }} + batch / {{ attention.sharers }} * {{ size(key_blocks * (key_quads + value_quads)) }};
    const int count = (seen + {{ 16 * key_chunks - 1 }}) / {{ 16 * key_chunks }};
    start_pipeline(stages, mbarriers, source, count);
{% elif shares_keys %}
    local float4 stages[2][{{ key_quads + value_quads }}] __attribute__((aligned(128)));
    FETCHED;
    FETCH(0)
{% endif %}
    Fragment queries[{{ chunks }}][2];
    float4 sums[{{ slabs }}][4];
    float largest[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};
    UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++) queries[i / 2][i % 2] = to_fragment(query(ARGS, batch, rows[i % 2], i / 2 * 4 + t), true);
    UNROLL for (int i = 0; i < {{ 4 * slabs }}; i++) sums[i / 4][i % 4] = 0;

    NO_UNROLL for (int start = 0; start < seen; start += {{ 16 * key_chunks * key_slices }}) {
        const int first = start + key_slice * {{ 16 * key_chunks }};
        float4 products[{{ 2 * key_chunks }}];
{% if shares_keys %}
        // ptxas may reuse the registers of a wgmma operand that is live across the loop. So each iteration makes its own.
        Fragment own_queries[{{ 2 * chunks }}];
        UNROLL for (int i = 0; i < {{ 2 * chunks * words }}; i++)
            own_queries[i / {{ words }}].at[i % {{ words }}] = queries[i / {{ 2 * words }}][i / {{ words }} % 2].at[i % {{ words }}] ^ (start & get_group_id(1));
{% endif %}
{% if way.operands == "prepacked" %}
        local const float4 *block = acquire(stages, mbarriers, source, count, start / {{ 16 * key_chunks }});
        multiply_keys(exchange, products, own_queries, block, 0);
{% elif shares_keys %}
        local float4 *block = stages[start / {{ 16 * key_chunks }} % 2];
        STAGE(block)
        PUBLISH;
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(first + {{ 16 * key_chunks }})
        multiply_keys(exchange, products, own_queries, block, 0);
{% else %}
        float4 keys[{{ chunks }}][{{ 2 * key_chunks }}], values[{{ slabs }}][{{ 4 * key_chunks }}];
        UNROLL for (int c = 0; c < {{ 2 * key_chunks }}; c++) {
            UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) keys[chunk][c] = KEY(first, c, chunk);
            products[c] = 0;
        }
        UNROLL for (int chunk = 0; chunk < {{ chunks }}; chunk++) {
            Fragment words[{{ 2 * key_chunks }}];
            UNROLL for (int c = 0; c < {{ 2 * key_chunks }}; c++) words[c] = to_fragment(keys[chunk][c], false);
            multiply_keys(exchange, products, queries[chunk], words);
        }
        UNROLL for (int j = 0; j < {{ 4 * key_chunks }}; j++)
            UNROLL for (int slab = 0; slab < {{ slabs }}; slab++) values[slab][j] = VALUE(first, j, slab);
{% endif %}

        float4 scores[2][{{ key_chunks }}];
        UNROLL for (int i = 0; i < {{ 2 * key_chunks }}; i++) {
            const int h = i % 2, c = i / 2;
            const float4 own = h ? (float4)(products[2 * c].zw, products[2 * c + 1].zw) : (float4)(products[2 * c].xy, products[2 * c + 1].xy);
            scores[h][c] = score(ARGS, batch, rows[h], min(first / 4 + 4 * c + t, (KEYS - 1) / 4), own);
        }
        if (first + {{ 16 * key_chunks }} > KEYS) {
{% if profile.inline_ptx %}
            asm volatile("");  // keeps the branch, or every block would pay for the tests
{% endif %}
            UNROLL for (int i = 0; i < {{ 2 * key_chunks }}; i++)
                scores[i % 2][i / 2] = first + i / 2 * 16 + 4 * t + (int4)(0, 1, 2, 3) < KEYS ? scores[i % 2][i / 2] : -INFINITY;
        }
        Fragment weights[{{ key_chunks }}][2];
        float scale[2];
        UNROLL for (int h = 0; h < 2; h++) {
            float grown = largest[h];
            UNROLL for (int c = 0; c < {{ key_chunks }}; c++)
                grown = fmax(fmax(grown, fmax(scores[h][c].x, scores[h][c].y)), fmax(scores[h][c].z, scores[h][c].w));
            grown = fmax(grown, neighbour(exchange, grown, 1));
            grown = fmax(grown, neighbour(exchange, grown, 2));
            scale[h] = rescale(largest + h, grown);
            total[h] *= scale[h];
            UNROLL for (int c = 0; c < {{ key_chunks }}; c++) {
                const float4 weight = WEIGHT(scores[h][c], largest[h]);
                total[h] += (weight.x + weight.y) + (weight.z + weight.w);
                weights[c][h] = to_fragment(weight, true);
            }
        }
        UNROLL for (int i = 0; i < {{ 4 * slabs }}; i++) sums[i / 4][i % 4] *= (float4)(scale[0], scale[0], scale[1], scale[1]);
{% if adds_outside %}
        float4 added[{{ slabs }}][4] = {0};
{% endif %}
{% if shares_keys %}
        multiply_values(exchange, {{ "added" if adds_outside else "sums" }}[0], weights[0], block + {{ key_quads }}, {{ 0 if adds_outside else 1 }});
{% else %}
        UNROLL for (int slab = 0; slab < {{ slabs }}; slab++)
            UNROLL for (int c = 0; c < {{ key_chunks }}; c++) {
                const float4 *four = values[slab] + 4 * c;
                const Fragment words[4] = {VALUE_FRAGMENT(four, 0), VALUE_FRAGMENT(four, 1), VALUE_FRAGMENT(four, 2), VALUE_FRAGMENT(four, 3)};
                multiply_values(exchange, added[slab], weights[c], words);
            }
{% endif %}
{% if way.operands == "prepacked" %}
        release(mbarriers, start / {{ 16 * key_chunks }});
{% endif %}
{% if adds_outside %}
        UNROLL for (int i = 0; i < {{ 4 * slabs }}; i++) sums[i / 4][i % 4] += added[i / 4][i % 4];
{% endif %}
    }

    UNROLL for (int h = 0; h < 2; h++) {
        total[h] += neighbour(exchange, total[h], 1);
        total[h] += neighbour(exchange, total[h], 2);
    }
{% if key_slices > 1 %}
    // The warps have shared out the keys. The first brings all their sums to one scale.
    local float4 shared[{{ 4 * slabs + 1 }}][{{ group_size }}];
    shared[0][get_local_id(0)] = (float4)(largest[0], largest[1], total[0], total[1]);
    UNROLL for (int i = 0; i < {{ 4 * slabs }}; i++) shared[i + 1][get_local_id(0)] = sums[i / 4][i % 4];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (key_slice) return;
    float2 overall = -INFINITY, totals = 0;
    UNROLL for (int other = 0; other < {{ key_slices }}; other++) overall = fmax(overall, shared[0][get_local_id(0) + 32 * other].xy);
    UNROLL for (int other = 0; other < {{ key_slices }}; other++) {
        const int from = get_local_id(0) + 32 * other;
        const float2 scale = WEIGHT(shared[0][from].xy, overall);
        totals += shared[0][from].zw * scale;
        UNROLL for (int i = 0; i < {{ 4 * slabs }}; i++) sums[i / 4][i % 4] = (other ? sums[i / 4][i % 4] : 0) + shared[i + 1][from] * scale.xxyy;
    }
    total[0] = totals.x, total[1] = totals.y;
{% endif %}
    uint doubtful = 0;
{% for slab in range(slabs) %}
{% for i in range(4) %}
    {
        const float4 sum = (float4)(sums[{{ slab }}][0].s{{ i }}, sums[{{ slab }}][1].s{{ i }}, sums[{{ slab }}][2].s{{ i }}, sums[{{ slab }}][3].s{{ i }});
        if (IS_FINITE(sum)) store_quad(ARGS, batch, first_row + {{ i // 2 * 8 }}, {{ 8 * slab + i % 2 }} + 2 * t, NORMALISED(sum, total[{{ i // 2 }}]));
        else doubtful |= {{ 2 ** (4 * slab + i) }};
    }
{% endfor %}
{% endfor %}
    NO_UNROLL for (int i = 0; doubtful >> i; i++) {
        const int row = first_row + i % 4 / 2 * 8, quad = i / 4 * 8 + i % 2 + 2 * t;
        if (doubtful >> i & 1 && row < {{ size(attention.queries) }}) store_quad(ARGS, batch, row, quad, plain_result(ARGS, batch, row, quad));
    }
}
{% endblock %}
