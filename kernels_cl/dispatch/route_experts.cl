#define EACH(name, count) for (int name = get_local_id(0); name < count; name += {{ group_size }})

// A group chooses for one token. An expert's rank is the number of those that beat it; of two equals, the later wins.
KERNEL {
    local float scores[{{ task.count }}], shares[{{ task.chosen }}];
    local int chosen[{{ task.chosen }}];
    const int token = get_group_id(0);
    EACH(expert, {{ task.count }}) {
        const float own = score(ARGS, token, expert);
        scores[expert] = isnan(own) ? INFINITY : own;  // so that each rank is given once
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(expert, {{ task.count }}) {
        const float own = scores[expert];
        float largest = own;
        int rank = 0;
        _Pragma("unroll 16") for (int other = 0; other < {{ task.count }}; other++) {
            rank += (scores[other] > own) | (scores[other] == own & other > expert);
            largest = fmax(largest, scores[other]);
        }
        if (rank < {{ task.chosen }}) {
            chosen[rank] = expert;
            shares[rank] = {{ "mixing(ARGS, token, expert)" if task.mixing else "exp(own - largest)" }};
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(rank, {{ task.chosen }}) {
        float total = 0;
{% if task.normalises %}
        for (int other = 0; other < {{ task.chosen }}; other++) total += shares[other];
{% elif not task.mixing %}
        for (int other = 0; other < {{ task.count }}; other++) total += exp(scores[other] - scores[chosen[0]]);
{% endif %}
        {{ buffer(routes.experts, true) }}[token * {{ task.chosen }} + rank] = chosen[rank];
        {{ buffer(routes.weights, true) }}[token * {{ task.chosen }} + rank] = total == 0 ? shares[rank] : shares[rank] / total;
    }
}
