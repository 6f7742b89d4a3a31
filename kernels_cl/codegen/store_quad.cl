// Passes four neighbouring results to the store hook, as far as they exist.
INLINE void store_quad(PARAMS, int batch, int row, int quad, {{ sum_type }}4 sums) {
    if (row >= {{ size(M) }}) return;
{% if store_width == 4 %}
    if (quad < {{ size(N // 4) }}) store(ARGS, batch, row, quad, sums);
{% else %}
{% if unrolls_stores is defined %}
    // Without tests between them, their loads overlap.
    if (4 * quad + 4 <= {{ size(N) }}) {
{% for lane in range(4) %}
        store(ARGS, batch, row, 4 * quad + {{ lane }}, sums.s{{ lane }});
{% endfor %}
        return;
    }
{% endif %}
    NO_UNROLL for (int column = 4 * quad; column < min(4 * quad + 4, {{ size(N) }}); column++) {
        store(ARGS, batch, row, column, sums.x);
        sums = sums.yzwx;
    }
{% endif %}
}
