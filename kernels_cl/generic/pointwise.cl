// Each work-item computes one vector.
KERNEL {
    const int item = get_global_id(0);
    if (item < {{ size(items) }}) compute(ARGS, item);
}
