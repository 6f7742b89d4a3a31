// The value of the work-item in this warp whose number differs in the bits of `distance`.
INLINE float shuffled_float(float own, int distance) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(own), "r"(distance));
    return other;
}
