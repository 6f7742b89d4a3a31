{% from "specs/online_softmax.cl" import online_softmax with context %}
{% set slices = group_size // width %}
{{ online_softmax() }}
// A group joins the splits of {{ width }} channels of one head and token. Each split has left its largest score, its total,
// and its sums. {{ slices }} slices of the group share the splits, so that few loads wait for one another.
KERNEL {
    local float shared[3][{{ group_size }}];
    const int item = get_local_id(0), number = get_group_id(0) / {{ columns }}, head = number % {{ task.heads }}, row = number / {{ task.heads }};
    const int wanted = get_group_id(0) % {{ columns }} * {{ width }} + item % {{ width }}, channel = min(wanted, {{ task.channels - 1 }});
    float largest = -INFINITY, sums[2], unused = 0;
    sums[0] = sums[1] = 0;  // some compilers keep an initialised array in scratch memory
    _Pragma("unroll 4") for (int n = item / {{ width }}; n < {{ size(splits) }}; n += {{ slices }}) {
        global const float *split = {{ buffer(partial) }} + (number * {{ size(splits) }} + n) * {{ task.channels + 2 }};
        ADD_KEY(largest, unused, sums, 2, split[0], split[i ? 2 + channel : 1])
    }
    shared[0][item] = largest, shared[1][item] = sums[0], shared[2][item] = sums[1];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item >= {{ width }} || wanted != channel) return;
    for (int other = item + {{ width }}; other < {{ group_size }}; other += {{ width }})
        ADD_KEY(largest, unused, sums, 2, shared[0][other], shared[1 + i][other])
    const float total = sums[0] + WEIGHT(sink(ARGS, head), largest);
    store(ARGS, row / {{ size(task.tokens) }}, head, row % {{ size(task.tokens) }}, channel, NORMALISED(sums[1], total));
}
