{% set floats, across = "float" ~ (width if width > 1 else ""), -(-vectors // columns) %}
{% set sums = 1 + 2 * task.queries %}
#define EACH_K {{ "UNROLL " if not profile.is_cpu }}for (int i = 0, k = slice * {{ share }}; i < {{ share }}; i++, k++)
#define EACH(name, count) UNROLL for (int name = 0; name < count; name++)
#define STORE_STATE(slot, value) EACH_K if (is_own && k < {{ task.key_channels }}) store_state(ARGS, slot, batch, head, k, column, value)

// A column of the state stays in the registers of {{ slices }} work-items. They add up their sums once for each token, because
// what a query reads from the new state is what it reads from the decayed one, plus query . key times the change.
KERNEL {
    const int slice = get_local_id(0) / {{ columns }}, place = get_local_id(0) % {{ columns }}, row = get_group_id(0) / {{ across }};
    const int head = row % {{ task.heads }}, batch = row / {{ task.heads }};
    const int wanted = get_group_id(0) % {{ across }} * {{ columns }} + place, column = min(wanted, {{ vectors - 1 }});
    const bool is_own = wanted == column;
{% if slices > 1 %}
    local float partial[{{ sums }}][{{ slices }}][{{ columns }}];
{% endif %}
    {{ floats }} state[{{ share }}];
{% if resumes %}
    global float *carried = {{ buffer(carried, true) }} + get_global_id(0) * {{ share }};
{% endif %}
    EACH_K state[i] = {{ "FIRST_STEP ? carried[i] : " if resumes }}past(ARGS, batch, head, k, column);
    for (int token = {{ "FIRST_STEP" if resumes else 0 }}; token < {{ "END_STEP" if resumes else size(task.tokens) }}; token++) {
        {{ floats }} sums[{{ sums }}];
        EACH(n, {{ sums }}) sums[n] = 0;
        EACH_K {
            const float own_key = key(ARGS, batch, head, token, k);
            state[i] *= decay(ARGS, batch, head, token, k);
            sums[0] += own_key * state[i];
            EACH(n, {{ task.queries }}) {
                const float own_query = query(ARGS, batch, head, token, n, k);
                sums[2 * n + 1] += own_query * state[i];
                sums[2 * n + 2] += own_query * own_key;
            }
        }
{% if slices > 1 %}
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(n, {{ sums }}) partial[n][slice][place] = sums[n];
        barrier(CLK_LOCAL_MEM_FENCE);
        EACH(n, {{ sums }}) {
            sums[n] = 0;
            EACH(other, {{ slices }}) sums[n] += partial[n][other][place];
        }
{% endif %}
        {{ floats }} change = value(ARGS, batch, head, token, column);
{% if task.rate %}
        change = rate(ARGS, batch, head, token) * (change - sums[0]);
{% endif %}
        EACH_K state[i] += key(ARGS, batch, head, token, k) * change;
        if (is_own && slice == 0)
            EACH(n, {{ task.queries }}) store(ARGS, batch, head, token, n, column, sums[2 * n + 1] + sums[2 * n + 2] * change);
{% if task.window > 1 %}
        const int slot = token - {{ size(task.tokens) }} + {{ task.window }};
        if (slot >= 0 && slot < {{ task.window - 1 }}) STORE_STATE(slot, state[i]);
{% endif %}
    }
{% if resumes %}
    if (!IS_LAST_LEG) {
        EACH_K carried[i] = state[i];
        return;
    }
{% endif %}
{% if task.window > 1 %}
    for (int slot = 0; slot < {{ task.window }} - max({{ size(task.tokens) }}, 1); slot++) STORE_STATE(slot, 0);
{% endif %}
    STORE_STATE({{ task.window - 1 }}, state[i]);
}
