{% from "specs/online_softmax.cl" import online_softmax with context %}
{{ online_softmax() }}
// A group joins the splits of one head and token. Each has left its largest score, its total, and its sums.
KERNEL {
    const int group = get_group_id(0), head = group % {{ task.heads }}, row = group / {{ task.heads }};
    for (int channel = get_local_id(0); channel < {{ task.channels }}; channel += {{ group_size }}) {
        global const float *split = {{ buffer(partial) }} + group * {{ size(splits) }} * {{ task.channels + 2 }};
        float largest = -INFINITY, sums[2], unused = 0;
        sums[0] = sums[1] = 0;  // some compilers keep an initialised array in scratch memory
        _Pragma("unroll 8") for (int n = 0; n < {{ size(splits) }}; n++, split += {{ task.channels + 2 }})
            ADD_KEY(largest, unused, sums, 2, split[0], split[i ? 2 + channel : 1])
        const float total = sums[0] + WEIGHT(sink(ARGS, head), largest);
        store(ARGS, row / {{ size(task.tokens) }}, head, row % {{ size(task.tokens) }}, channel, NORMALISED(sums[1], total));
    }
}
