{# What every portable matmul starts with. #}
{% with M = matmul.M, N = matmul.N %}
{% include "codegen/store_quad.cl" %}
{% endwith %}

#define FIND_TILE \
    const uint group = get_group_id(0); \
    const int first_quad = group % {{ size(column_tiles) }} * {{ tile.N // 4 }}; \
    const int first_row = group / {{ size(column_tiles) }} % {{ size(row_tiles) }} * {{ tile.M }}; \
    const uint part = group / {{ size(column_tiles) }} / {{ size(row_tiles) }}, batch = part / {{ tile.split_k }}; \
    const int first_k_tile = part % {{ tile.split_k }} * {{ size(k_tiles_per_split) }}; \
    const int last_k_tile = min(first_k_tile + {{ size(k_tiles_per_split) }}, {{ size(k_tiles) }});
// Columns past the end repeat the last ones, which costs less than a test.
#define EXISTING(quad) {{ "(quad)" if last_quad is none else "min((int)(quad), %s)" % size(last_quad) }}
#define LEFT_AS_float(quad) convert_float4(quad)
#define RIGHT_AS_float(quad) convert_float4(quad)

