{% include "backends/portable/tile.cl" %}
{% set fragments = instruction.fragments %}
{% set down, across = tile.sub_group_rows // instruction.M, tile.sub_group_columns // instruction.N %}
{% set lines = {"left": tile.M, "right": tile.N} %}
{% set first = {"left": "first_row", "right": "4 * first_quad"} %}
{% set depth_quads = tile.K // 4 %}
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
{{ fragments.preamble }}
#define MULTIPLY(a, b, c) {{ fragments.code }}
#define EACH_ROW UNROLL for (int r = 0; r < {{ down }}; r++)
#define EACH_COLUMN UNROLL for (int c = 0; c < {{ across }}; c++)
#define LINE(turn) (item / {{ depth_quads }} + turn * {{ group_size // depth_quads }})

{# Each work-item's part of the operand that starts at `from`, in local memory. #}
{% for name, fragment in [("left", fragments.left), ("right", fragments.right)] %}
{% set run = [fragment.run, 8] | min %}
INLINE {{ fragment.type }} {{ name }}_fragment(local const ushort *from, int lane) {
#define AT(e) *(local const ushort{{ run if run > 1 }} *)(from + ({{ fragment.line }}) * {{ tile.pitch }} + {{ fragment.place }})
    return as_{{ fragment.type }}((ushort{{ fragment.size }})({% for e in range(0, fragment.size, run) %}AT({{ e }}){{ ", " if not loop.last }}{% endfor %}));
#undef AT
}
{% endfor %}

{% macro each_quad(k_tile) %}
{% for name in lines %}
        UNROLL for (int turn = 0; turn < {{ -(-lines[name] * depth_quads // group_size) }}; turn++)
            if ({{ "LINE(turn) < %d" % lines[name] if lines[name] * depth_quads % group_size else "true" }})
                {{ caller(name, "ARGS, batch, %s + LINE(turn), %s, item %% %d" % (first[name], k_tile, depth_quads)) | trim }}
{% endfor %}
{% endmacro %}
// A group computes {{ tile.M }} by {{ tile.N }} results, and a sub-group {{ tile.sub_group_rows }} by {{ tile.sub_group_columns }} of them.
{{ fragments.attribute }}
KERNEL {
    local float4 shared[{{ tile.local_bytes // 16 }}];
    local ushort *const left_lines = (local ushort *)shared, *const right_lines = left_lines + {{ tile.M * tile.pitch }};
    const int item = get_local_id(0), lane = item % {{ tile.lanes }}, sub_group = item / {{ tile.lanes }};
    const int x = sub_group % {{ tile.N // tile.sub_group_columns }}, y = sub_group / {{ tile.N // tile.sub_group_columns }};
    FIND_TILE
    {{ fragments.result.type }} acc[{{ down }}][{{ across }}];
{% for name in lines %}
    {{ operands[name].type }} next_{{ name }}[{{ -(-lines[name] * depth_quads // group_size) }}];
{% endfor %}
    EACH_ROW EACH_COLUMN acc[r][c] = 0;
    if (first_k_tile < last_k_tile) {
{% call(name, at) each_quad("first_k_tile") %}next_{{ name }}[turn] = fetch_{{ name }}({{ at }});{% endcall %}
    }

    NO_UNROLL for (int k_tile = first_k_tile; k_tile < last_k_tile; k_tile++) {
{% call(name, at) each_quad("k_tile") %}
*(local ushort4 *)({{ name }}_lines + LINE(turn) * {{ tile.pitch }} + item % {{ depth_quads }} * 4) = as_ushort4(convert_half4({{ name }}({{ at }}, next_{{ name }}[turn])));
{% endcall %}
        barrier(CLK_LOCAL_MEM_FENCE);
{% call(name, at) each_quad("min(k_tile + 1, last_k_tile - 1)") %}next_{{ name }}[turn] = fetch_{{ name }}({{ at }});{% endcall %}
        {{ "NO_" if is_crowded }}UNROLL for (int k = 0; k < {{ tile.K }}; k += {{ instruction.K }}) {
            {{ fragments.right.type }} columns[{{ across }}];
            EACH_COLUMN columns[c] = right_fragment(right_lines + (x * {{ across }} + c) * {{ instruction.N * tile.pitch }} + k, lane);
            EACH_ROW {
                const {{ fragments.left.type }} rows = left_fragment(left_lines + (y * {{ down }} + r) * {{ instruction.M * tile.pitch }} + k, lane);
                EACH_COLUMN acc[r][c] = MULTIPLY(rows, columns[c], acc[r][c]);
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // Through local memory, one row of sub-groups at a time, the results become vectors along the columns.
#define PLACE(e) (r * {{ instruction.M }} + {{ fragments.result.line }}) * {{ tile.N }} + (x * {{ across }} + c) * {{ instruction.N }} + {{ fragments.result.place }}
    NO_UNROLL for (int band = 0; band < {{ tile.M // tile.sub_group_rows }}; band++) {
        if (y == band) EACH_ROW EACH_COLUMN {
{% for e in range(fragments.result.size) %}
            ((local float *)shared)[PLACE({{ e }})] = acc[r][c].s{{ e }};
{% endfor %}
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        NO_UNROLL for (int at = item; at < {{ tile.sub_group_rows * tile.N // 4 }}; at += {{ group_size }})
            store_quad(ARGS, part, first_row + band * {{ tile.sub_group_rows }} + at / {{ tile.N // 4 }}, first_quad + at % {{ tile.N // 4 }}, shared[at]);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
