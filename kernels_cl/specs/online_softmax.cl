{# The online softmax of every attention kernel. `exp` takes and gives `type`, or any vector if it is overloaded. #}
{% macro online_softmax(attention=none, type="float", exp="exp") %}
{% set is_empty = "false" if not attention else "!(total > 0)" if attention.zero_if_undefined else size(attention.keys) ~ " == 0" %}
// A row keeps its largest score so far, and sums of weights and of weighted values that are relative to it.
#define WEIGHT(score, maximum) {{ exp }}((score) - ((maximum) == -INFINITY ? 0 : (maximum)))
{# A GPU shares one division among a row, at the price of a second rounding. #}
#define NORMALISED(sum, total) ({{ is_empty }} ? 0 : (sum) {{ "/ (total)" if profile.is_cpu else "* (1 / (total))" }})

// Takes `score` into the maximum, and returns the factor that brings the earlier sums to the new one.
INLINE {{ type }} rescale(float *maximum, float score) {
    const float before = *maximum;
    *maximum = fmax(before, score);
    return WEIGHT(before, *maximum);
}

// Adds one key to a row, whose `count` sums of values are `sums[i]`. `value` may use `i`.
#define ADD_KEY(maximum, total, sums, count, score, value) { \
    const float scale = rescale(&(maximum), score), weight = WEIGHT(score, maximum); \
    total = total * scale + weight; \
    UNROLL for (int i = 0; i < (count); i++) (sums)[i] = (sums)[i] * scale + weight * (value); }
{% endmacro %}
