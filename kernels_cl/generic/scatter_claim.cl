// The last turn with each index leaves its number there.
KERNEL {
    const int item = get_global_id(0);
    if (item < {{ size(items) }}) atomic_max({{ buffer(winners, true) }} + slot_of(ARGS, item), turn_of(ARGS, item));
}
