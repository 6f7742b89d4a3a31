{% from "specs/online_softmax.cl" import online_softmax with context %}
{% with M = attention.queries, N = attention.value_dim %}
{% include "codegen/store_quad.cl" %}
{% endwith %}

{% set across, down, key_quads = tile.across, tile.down, tile.keys // 4 // tile.across %}
{% set depth_quads, value_quads = -(-attention.head_dim // 4), -(-attention.value_dim // 4) %}
{% set column_quads = -(-value_quads // across) %}
{% set pitch, weight_pitch = layout.pitch, layout.weight_pitch %}
{% macro shared_out(lines, quads) %}
{% set turns = -(-lines * quads // group_size) %}
{{ "for (uint turn = 0; turn < (uint)" ~ passed(turns) if profile.has_fewest_registers else "UNROLL for (uint turn = 0; turn < %d" % turns }}; turn++) {
{% if group_size % quads %}
            const int line = (item + turn * {{ group_size }}) / {{ quads }}, quad = (item + turn * {{ group_size }}) % {{ quads }};
{% else %}
            const int line = item / {{ quads }} + turn * {{ group_size // quads }}, quad = item % {{ quads }};
{% endif %}
{% if lines * quads % group_size %}
            if (line >= {{ lines }}) continue;
{% endif %}
            {{ caller() | trim }}
        }
{% endmacro %}
{% macro loop_over(name, count) %}
{% set hint, end = ("NO_UNROLL", "(int)" ~ passed(count)) if profile.hides_loop_counts else ('_Pragma("unroll 4")', count) %}
{{ hint }} for (int {{ name }} = 0; {{ name }} < {{ end }}; {{ name }}++)
{%- endmacro %}
{{ online_softmax(attention) }}
#define EACH_ROW UNROLL for (int r = 0; r < {{ tile.item_rows }}; r++)
#define ROW (r * {{ down }} + y)

// A group takes {{ tile.rows }} rows, and walks over the keys {{ tile.keys }} at a time. A work-item holds {{ tile.item_rows }} of the rows, with
// {{ 4 * key_quads }} scores and {{ 4 * column_quads }} results of each.
KERNEL {
    local float4 queries[{{ layout.queries }}], values[{{ layout.values }}];
    local float4 keys_or_weights[{{ layout.keys_or_weights }}];
    local float of_row[{{ tile.rows }}][{{ across + 1 }}];
    const uint item = get_local_id(0), group = get_group_id(0);
    const int x = item / 2 % {{ across }}, y = item % 2 + item / {{ 2 * across }} * 2;  // neighbours share what they read
    const int batch = group / {{ size(blocks) }}, first_row = group % {{ size(blocks) }} * {{ tile.rows }};
    const int last_row = {{ size(attention.queries) }} - 1, keys = {{ size(attention.keys) }};
    float4 sums[{{ tile.item_rows }}][{{ column_quads }}];
    float largest[{{ tile.item_rows }}], totals[{{ tile.item_rows }}];
    EACH_ROW {
        largest[r] = -INFINITY;
        totals[r] = 0;
        UNROLL for (int c = 0; c < {{ column_quads }}; c++) sums[r][c] = 0;
    }
    {%+ call shared_out(tile.rows, depth_quads) %}
        queries[line * {{ pitch }} + quad] = query(ARGS, batch, min(first_row + line, last_row), quad);
    {% endcall %}

{% if attention.visible %}
    const int seen = min(keys, visible(ARGS, batch, min(first_row + {{ tile.rows - 1 }}, last_row)));
{% endif %}
    NO_UNROLL for (int start = 0; start < {{ "seen" if attention.visible else "keys" }}; start += {{ tile.keys }}) {
        // Every fourth key lies together, so that an item's neighbouring keys do not share a bank with the next item's.
        {%+ call shared_out(tile.keys, depth_quads) %}
            keys_or_weights[(line % 4 * {{ tile.keys // 4 }} + line / 4) * {{ pitch }} + quad] = key(ARGS, batch, min(start + line, keys - 1), quad);
        {% endcall %}
        {%+ call shared_out(tile.keys, value_quads) %}
            const float4 part = value(ARGS, batch, min(start + line, keys - 1), quad);
            values[line * {{ value_quads }} + quad] = start + line < keys ? part : 0;
        {% endcall %}
        barrier(CLK_LOCAL_MEM_FENCE);

        float4 scores[{{ tile.item_rows }}][{{ key_quads }}];
        EACH_ROW UNROLL for (int j = 0; j < {{ key_quads }}; j++) scores[r][j] = 0;
        {{ loop_over("d", depth_quads) }} {
            float4 rows[{{ tile.item_rows }}];
            EACH_ROW rows[r] = (queries + y * {{ pitch }} + d)[r * {{ down * pitch }}];
            UNROLL for (int j = 0; j < {{ key_quads }}; j++) {
{% for lane in range(4) %}
                const float4 key{{ lane }} = (keys_or_weights + x * {{ pitch }} + d)[({{ lane * tile.keys // 4 }} + j * {{ across }}) * {{ pitch }}];
{% endfor %}
{% for part in "xyzw" %}
                EACH_ROW scores[r][j] += rows[r].{{ part }} * (float4)(key0.{{ part }}, key1.{{ part }}, key2.{{ part }}, key3.{{ part }});
{% endfor %}
            }
        }
        EACH_ROW {
            float4 own = largest[r];
            UNROLL for (int j = 0; j < {{ key_quads }}; j++) {
                const int quad = start / 4 + j * {{ across }} + x;
                const float4 found = score(ARGS, batch, min(first_row + ROW, last_row), min(quad, (keys - 1) / 4), scores[r][j]);
                scores[r][j] = 4 * quad + (int4)(0, 1, 2, 3) < keys ? found : -INFINITY;
                own = fmax(own, scores[r][j]);
            }
            of_row[ROW][x] = fmax(fmax(own.x, own.y), fmax(own.z, own.w));
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        EACH_ROW {
            float grown = of_row[ROW][0];
            UNROLL for (int other = 1; other < {{ across }}; other++) grown = fmax(grown, of_row[ROW][other]);
            const float scale = rescale(largest + r, grown);
            totals[r] *= scale;
            UNROLL for (int c = 0; c < {{ column_quads }}; c++) sums[r][c] *= scale;
            UNROLL for (int j = 0; j < {{ key_quads }}; j++) {
                const float4 weights = WEIGHT(scores[r][j], largest[r]);
                totals[r] += (weights.x + weights.y) + (weights.z + weights.w);
                keys_or_weights[ROW * {{ weight_pitch }} + j * {{ across }} + x] = weights;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        {{ loop_over("j", tile.keys // 4) }} {
            float4 weights[{{ tile.item_rows }}];
            EACH_ROW weights[r] = (keys_or_weights + y * {{ weight_pitch }} + j)[r * {{ down * weight_pitch }}];
            UNROLL for (int c = 0; c < {{ column_quads }}; c++) {
                local const float4 *column = values + j * {{ 4 * value_quads }} + min(c * {{ across }} + x, {{ value_quads - 1 }});
{% for lane in range(4) %}
                EACH_ROW sums[r][c] += weights[r].s{{ lane }} * column[{{ lane * value_quads }}];
{% endfor %}
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    EACH_ROW of_row[ROW][x] = totals[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_ROW {
        float total = 0;
        UNROLL for (int other = 0; other < {{ across }}; other++) total += of_row[ROW][other];
        UNROLL for (int c = 0; c < {{ column_quads }}; c++)
            store_quad(ARGS, batch, first_row + ROW, c * {{ across }} + x, NORMALISED(sums[r][c], total));
    }
}
