#define EACH(name, count) for (int name = get_local_id(0); name < count; name += {{ group_size }})

// One group makes a counting sort, in which each expert starts a new block of {{ rows }} rows. It gives each pair its row,
// each row its token, and each block its expert.
KERNEL {
    local int next[{{ task.count }}];
    EACH(expert, {{ task.count }}) next[expert] = 0;
    EACH(block, {{ size(blocks) }}) {{ buffer(owners, true) }}[block] = 0;
    EACH(row, {{ size(blocks * rows) }}) {{ buffer(sources, true) }}[row] = 0;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    EACH(pair, {{ size(pairs) }}) atomic_inc(&next[{{ buffer(experts) }}[pair]]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        for (int expert = 0, row = 0; expert < {{ task.count }}; expert++) {
            const int count = next[expert];
            next[expert] = row;
            row += (count + {{ rows - 1 }}) / {{ rows }} * {{ rows }};
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(pair, {{ size(pairs) }}) {
        const int expert = {{ buffer(experts) }}[pair], row = atomic_inc(&next[expert]);
        {{ buffer(places, true) }}[pair] = row;
        {{ buffer(sources, true) }}[row] = pair / {{ task.chosen }};
        if (row % {{ rows }} == 0) {{ buffer(owners, true) }}[row / {{ rows }}] = expert;
    }
}
