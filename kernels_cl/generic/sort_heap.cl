{% include "generic/sort_entry.cl" %}

// A binary heap with its last entry on top. This puts `entry` in the place of the one at `at`.
INLINE void sift(global Entry *heap, int count, int at, Entry entry) {
    while (at < count / 2) {
        int child = 2 * at + 1;
        child += precedes(heap[child], heap[min(child + 1, count - 1)]);
        if (precedes(heap[child], entry)) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = entry;
}

INLINE void heapify(global Entry *heap, int count) {
    for (int at = count / 2 - 1; at >= 0; at--) sift(heap, count, at, heap[at]);
}

INLINE Entry pop(global Entry *heap, int count) {
    const Entry top = heap[0];
    sift(heap, count - 1, 0, heap[count - 1]);
    return top;
}
