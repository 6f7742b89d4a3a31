// Asynchronous copies into local memory, and the mbarriers that say when they have arrived.
// Emulated, a copy is done at once, and every wait is a barrier.
{% if profile.inline_ptx %}
#define LOCAL_ADDRESS(pointer) "r"((uint)(ulong)(pointer))
#define PUBLISH asm volatile("{{ defer[0] }} fence.proxy.async.shared::cta; {{ defer[1] }}" ::: "memory")
#define PUBLISH_MBARRIERS asm volatile("{{ defer[0] }} fence.mbarrier_init.release.cluster; {{ defer[1] }}" ::: "memory")
#define END_COPIES asm volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(later) asm volatile("cp.async.wait_group " #later "; bar.warp.sync -1;" ::: "memory")
{% else %}
#define PUBLISH
#define PUBLISH_MBARRIERS
#define END_COPIES
#define AWAIT_COPIES(later) barrier(CLK_LOCAL_MEM_FENCE)
{% endif %}

// An mbarrier completes a phase after `count` arrivals and all the bytes that it expects. A warp arrives as one.
INLINE void init_mbarrier(local ulong *mbarrier, int count) {
{% if profile.inline_ptx %}
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: LOCAL_ADDRESS(mbarrier), "r"(count) : "memory");
{% endif %}
}

INLINE void arrive(local ulong *mbarrier) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} { .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared.b64 _, [%0]; } {{ defer[1] }}"
        :: LOCAL_ADDRESS(mbarrier) : "memory");
{% endif %}
}

// A pipeline stage, and the parity of its mbarrier's phase.
typedef struct { uint slot, phase; } PipelineState;
INLINE PipelineState after(PipelineState place, uint length) {
    return place.slot == length - 1 ? (PipelineState){0, place.phase ^ 1} : (PipelineState){place.slot + 1, place.phase};
}

// Waits until the stage's mbarrier has completed that phase. The launch fails if that takes seconds.
INLINE void await(local ulong *mbarriers, PipelineState place) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} { .reg .pred open, again; .reg .b32 tries;\n"
        "mbarrier.try_wait.parity.shared.b64 open, [%0], %1; @open bra done; mov.b32 tries, 0;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 open, [%0], %1, 1000; @open bra done;\n"
        "add.u32 tries, tries, 1; setp.lt.u32 again, tries, 20000000; @again bra retry; trap;\n"
        "done: } {{ defer[1] }}" :: LOCAL_ADDRESS(mbarriers + place.slot), "r"(place.phase) : "memory");
{% else %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}

{# Defines `name`, with which a work-item copies 4, 8 or 16 bytes from `source + offset`, if they are `present`, or else zeros.
   Products of halves in registers are a few percent faster if even whole vectors pass through the first cache. #}
{% macro small_copy(name, source, bytes) %}
INLINE void {{ name }}(PARAMS, local void *to, int offset, bool present) {
{% if profile.inline_ptx %}
    asm volatile("cp.async.{{ "cg" if bytes == 16 and (words > 2 or left_stays | default(false)) else "ca" }}.shared.global [%0], [%1], {{ bytes }}, %2;"
        :: LOCAL_ADDRESS(to), "l"({{ source }} + offset), "r"(present ? {{ bytes }} : 0) : "memory");
{% else %}
    for (int i = 0; i < {{ bytes // 4 }}; i++) ((local uint *)to)[i] = !present ? 0 : ((global const uint *)({{ source }} + offset))[i];
{% endif %}
}
{% endmacro %}

// A warp copies a block and arrives at `mbarrier` with it.
INLINE void copy_block(local float4 *to, global const void *from, int quads, local ulong *mbarrier) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} { .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
        "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]; } {{ defer[1] }}"
        :: LOCAL_ADDRESS(to), "l"(from), "r"(16 * quads), LOCAL_ADDRESS(mbarrier) : "memory");
{% else %}
    for (int i = get_local_id(0) % 32; i < quads; i += 32) to[i] = ((global const float4 *)from)[i];
{% endif %}
}
