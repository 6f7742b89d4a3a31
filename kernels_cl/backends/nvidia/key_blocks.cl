{# How attention reads a block of keys and values, and how a group stages one for `wgmma`. #}
#define KEYS {{ size(attention.keys) }}
#define KEY(first, c, chunk) key(ARGS, batch, min((first) + (c) / 2 * 16 + g / 2 * 4 + (c) % 2 * 2 + g % 2, KEYS - 1), 4 * (chunk) + t)
#define VALUE(first, j, slab) value(ARGS, batch, min((first) + (j) / 4 * 16 + 4 * t + (j) % 4, KEYS - 1), 8 * (slab) + g)
#define VALUE_FRAGMENT(four, i) to_fragment((float4)((four)[0].s##i, (four)[1].s##i, (four)[2].s##i, (four)[3].s##i), false)
{% if way.operands != "registers" %}
{% include "backends/nvidia/async_copy.cl" %}
{% import "backends/nvidia/wgmma.cl" as wgmma with context %}
{{ wgmma }}
{% set warps = group_size // 32 %}
{% set key_jobs, value_jobs = 2 * key_chunks * chunks, key_chunks * slabs %}
// A job is a warp's share of a block: one chunk of eight keys, or 32 columns of 16 values.
#define EACH_JOB(jobs) UNROLL for (int n = 0, job = get_local_id(0) / 32; n < ((jobs) + {{ warps - 1 }}) / {{ warps }}; n++, job += {{ warps }}) \
    if ((jobs) % {{ warps }} == 0 || job < (jobs))
#define FETCH(first) if ((first) < KEYS) { \
    EACH_JOB({{ key_jobs }}) keys[n] = KEY(first, job / {{ chunks }}, job % {{ chunks }}); \
    EACH_JOB({{ value_jobs }}) UNROLL for (int j = 0; j < 4; j++) values[n][j] = VALUE(first, job / {{ slabs }} * 4 + j, job % {{ slabs }}); }
#define FETCHED float4 keys[{{ -(-key_jobs // warps) }}], values[{{ -(-value_jobs // warps) }}][4]
#define STAGE(block) { \
    EACH_JOB({{ key_jobs }}) stage_fragment(block, {{ 16 * key_chunks }}, job / {{ chunks }} * 8, job % {{ chunks }}, to_fragment(keys[n], false)); \
    EACH_JOB({{ value_jobs }}) { \
{% for i in range(4) %}
        stage_fragment((block) + {{ key_quads }}, {{ 32 * slabs }}, job % {{ slabs }} * 32 + {{ 8 * i }}, job / {{ slabs }}, VALUE_FRAGMENT(values[n], {{ i }})); \
{% endfor %}
    } }
{% endif %}
