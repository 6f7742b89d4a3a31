{% import "generic/reduction_team.cl" as row_team with context %}
// A team of {{ rows.team }} work-items shares a row.
KERNEL {
{{ row_team.scratch(rows) }}{% if profile.is_cpu %}
    const int last_row = min((int)(get_group_id(0) + 1) * {{ size(rows_per_group) }}, {{ size(rows.count) }});
    for (int row = get_group_id(0) * {{ size(rows_per_group) }}; row < last_row; row++) {
{% else %}
    const int item = get_local_id(0);
    const int member = {{ "item / %d" % rows_per_group if interleaved else "item %% %d" % rows.team }};
    const int wanted_row = get_group_id(0) * {{ rows_per_group }} + {{ "item %% %d" % rows_per_group if interleaved else "item / %d" % rows.team }};
    const int row = min(wanted_row, {{ size(rows.count) }} - 1);
{% endif %}
{{ row_team.reduce(rows, rows_per_group if interleaved else 1) }}{% if not profile.is_cpu %}
    if (wanted_row == row) {
{% endif %}
{{ rows.stores | indent(8, true) }}
    }
}
