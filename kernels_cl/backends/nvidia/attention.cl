{% extends "backends/nvidia/mma.cl" %}
{% block kernel %}
{% with M = attention.queries, N = attention.value_dim %}
{% include "codegen/store_quad.cl" %}
{% endwith %}

#define KEY(first, c, chunk) key(ARGS, batch, min((first) + (c) / 2 * 16 + g / 2 * 4 + (c) % 2 * 2 + g % 2, KEYS - 1), 4 * (chunk) + t)
#define VALUE(first, j, slab) value(ARGS, batch, min((first) + (j) / 4 * 16 + 4 * t + (j) % 4, KEYS - 1), 8 * (slab) + g)
#define VALUE_FRAGMENT(four, i) to_fragment((float4)((four)[0].s##i, (four)[1].s##i, (four)[2].s##i, (four)[3].s##i), false)
{% if shares_keys %}
{% include "backends/nvidia/async_copy.cl" %}
{% import "backends/nvidia/wgmma.cl" as wgmma with context %}
{{ wgmma }}
{% for name, columns, depth in [("keys", 16 * key_chunks, chunks), ("values", 32 * slabs, key_chunks)] %}
{{ wgmma.wgmma_product(name, columns, depth) }}
INLINE void multiply_{{ name }}(local Fragment *exchange, float4 *results, const Fragment *lefts, local const float4 *rights) {
    float sums[{{ columns // 2 }}] = {0};
    start_{{ name }}(sums, lefts, rights, 0, exchange);
    await_{{ name }}(sums);
    UNROLL for (int i = 0; i < {{ columns // 2 }}; i += 4) results[i / 4] = (float4)(sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
}

{% endfor %}
{% set warps = group_size // 32 %}
{% set key_jobs, value_jobs = 2 * key_chunks * chunks, key_chunks * slabs %}
{% set key_quads, value_quads = -(-chunks * words // 8) * 128 * key_chunks, -(-key_chunks * words // 8) * 256 * slabs %}
// A job is a warp's share of a block: one chunk of eight keys, or 32 columns of 16 values.
#define EACH_JOB(jobs) UNROLL for (int n = 0, job = get_local_id(0) / 32; n < ((jobs) + {{ warps - 1 }}) / {{ warps }}; n++, job += {{ warps }}) \
    if ((jobs) % {{ warps }} == 0 || job < (jobs))
#define FETCH(first) if ((first) < KEYS) { \
    EACH_JOB({{ key_jobs }}) keys[n] = KEY(first, job / {{ chunks }}, job % {{ chunks }}); \
    EACH_JOB({{ value_jobs }}) UNROLL for (int j = 0; j < 4; j++) values[n][j] = VALUE(first, job / {{ slabs }} * 4 + j, job % {{ slabs }}); }
{% else %}
{{ mma("multiply_keys", 1, 2 * key_chunks) }}
{{ mma("multiply_values", 1, 4) }}
{% endif %}
#define KEYS {{ size(attention.keys) }}
{% from "specs/online_softmax.cl" import online_softmax with context %}
{{ online_softmax(attention) }}
INLINE float4 scores_of(PARAMS, int batch, int row, int quad, float4 products) {
    const float4 scores = score(ARGS, batch, row, min(quad, (KEYS - 1) / 4), products);
    return 4 * quad + (int4)(0, 1, 2, 3) < KEYS ? scores : -INFINITY;
}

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
    EXCHANGE({{ 8 if shares_keys else 6 }});
    const int g = get_local_id(0) % 32 / 4, t = get_local_id(0) % 4;
    const int batch = get_group_id(0) / {{ size(blocks) }};
    const int first_row = get_group_id(0) % {{ size(blocks) }} * {{ group_size // 2 // key_slices }} + get_local_id(0) / {{ 32 * key_slices }} * 16 + g;
    const int key_slice = get_local_id(0) / 32 % {{ key_slices }};
    const int rows[2] = {min(first_row, {{ size(attention.queries) }} - 1), min(first_row + 8, {{ size(attention.queries) }} - 1)};
{% if shares_keys %}
    local float4 stages[2][{{ key_quads + value_quads }}] __attribute__((aligned(128)));
    float4 keys[{{ -(-key_jobs // warps) }}], values[{{ -(-value_jobs // warps) }}][4];
    FETCH(0)
{% endif %}
    Fragment queries[{{ chunks }}][2];
    float4 sums[{{ slabs }}][4];
    float largest[2] = {-INFINITY, -INFINITY}, total[2] = {0, 0};
    UNROLL for (int i = 0; i < {{ 2 * chunks }}; i++) queries[i / 2][i % 2] = to_fragment(query(ARGS, batch, rows[i % 2], i / 2 * 4 + t), true);
    UNROLL for (int i = 0; i < {{ 4 * slabs }}; i++) sums[i / 4][i % 4] = 0;

    NO_UNROLL for (int start = 0; start < KEYS; start += {{ 16 * key_chunks * key_slices }}) {
        const int first = start + key_slice * {{ 16 * key_chunks }};
        float4 products[{{ 2 * key_chunks }}];
{% if shares_keys %}
        local float4 *shared_keys = stages[start / {{ 16 * key_chunks }} % 2], *shared_values = shared_keys + {{ key_quads }};
        EACH_JOB({{ key_jobs }}) stage_fragment(shared_keys, {{ 16 * key_chunks }}, job / {{ chunks }} * 8, job % {{ chunks }}, to_fragment(keys[n], false));
        EACH_JOB({{ value_jobs }}) {
{% for i in range(4) %}
            stage_fragment(shared_values, {{ 32 * slabs }}, job % {{ slabs }} * 32 + {{ 8 * i }}, job / {{ slabs }}, VALUE_FRAGMENT(values[n], {{ i }}));
{% endfor %}
        }
        PUBLISH;
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(first + {{ 16 * key_chunks }})
        multiply_keys(exchange, products, queries[0], shared_keys);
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
            scores[h][c] = scores_of(ARGS, batch, rows[h], first / 4 + 4 * c + t, own);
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
        float4 added[{{ slabs }}][4] = {0};
{% if shares_keys %}
        multiply_values(exchange, added[0], weights[0], shared_values);
{% endif %}
        UNROLL for (int slab = 0; slab < {{ slabs }}; slab++) {
{% if not shares_keys %}
            UNROLL for (int c = 0; c < {{ key_chunks }}; c++) {
                const float4 *four = values[slab] + 4 * c;
                const Fragment words[4] = {VALUE_FRAGMENT(four, 0), VALUE_FRAGMENT(four, 1), VALUE_FRAGMENT(four, 2), VALUE_FRAGMENT(four, 3)};
                multiply_values(exchange, added[slab], weights[c], words);
            }
{% endif %}
            UNROLL for (int i = 0; i < 4; i++) sums[slab][i] = sums[slab][i] * (float4)(scale[0], scale[0], scale[1], scale[1]) + added[slab][i];
        }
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
