// A stage can go on once `finished` has counted the groups of all stages before it.
typedef struct { global uint *finished; uint needed; } Progress;

// The bound only ends a wait on a counter that a fault has spoilt.
INLINE void await_earlier_stages(Progress progress) {
    if (progress.needed == 0) return;
    if (get_local_id(0) == 0) {
        uint count = 0;
{% if profile.inline_ptx %}
        NO_UNROLL for (int polls = 0; count < progress.needed; polls++) {
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(progress.finished) : "memory");
            if (polls == 1 << 24) asm volatile("trap;");
        }
{% else %}
        for (ulong polls = 0; count < progress.needed && polls < 1UL << 34; polls++) count = atomic_or(progress.finished, 0);
{% endif %}
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
}

// Each of `total` groups calls these once, and the last call leaves zero for the next launch.
INLINE uint take_number(global uint *counter, uint total) {
{% if profile.inline_ptx %}
    uint number;
    asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(number) : "l"(counter), "r"(total - 1));
{% else %}
    const uint number = atomic_inc(counter);
    if (number == total - 1) atomic_xchg(counter, 0);
{% endif %}
    return number;
}

INLINE void count_as_finished(global uint *counter, uint total) {
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) > 0) return;
{% if profile.inline_ptx %}
    asm volatile("red.release.gpu.global.inc.u32 [%0], %1;" :: "l"(counter), "r"(total - 1) : "memory");
{% else %}
    take_number(counter, total);
{% endif %}
}
