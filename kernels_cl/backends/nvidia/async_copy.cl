// Copies into local memory that run behind the arithmetic, and the gates that say when they have arrived.
// Emulated, a copy is done at once, and every wait is a barrier.
{% if profile.inline_ptx %}
#define LOCAL_ADDRESS(pointer) "r"((uint)(ulong)(pointer))
#define PUBLISH asm volatile("{{ defer[0] }} fence.proxy.async.shared::cta; {{ defer[1] }}" ::: "memory")
#define PUBLISH_GATES asm volatile("{{ defer[0] }} fence.mbarrier_init.release.cluster; {{ defer[1] }}" ::: "memory")
#define END_COPIES asm volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(later) asm volatile("cp.async.wait_group " #later "; bar.warp.sync -1;" ::: "memory")
{% else %}
#define PUBLISH
#define PUBLISH_GATES
#define END_COPIES
#define AWAIT_COPIES(later) barrier(CLK_LOCAL_MEM_FENCE)
{% endif %}

// A gate opens each time that `count` arrivals have come, and all bytes announced to it. A warp arrives as one.
INLINE void make_gate(local ulong *gate, int count) {
{% if profile.inline_ptx %}
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: LOCAL_ADDRESS(gate), "r"(count) : "memory");
{% endif %}
}

INLINE void arrive(local ulong *gate) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} { .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.shared.b64 _, [%0]; } {{ defer[1] }}"
        :: LOCAL_ADDRESS(gate) : "memory");
{% endif %}
}

// A place in a ring of stages, and how often the ring has been passed.
typedef struct { uint slot, lap; } Place;
INLINE Place after(Place place, uint length) {
    return place.slot == length - 1 ? (Place){0, place.lap ^ 1} : (Place){place.slot + 1, place.lap};
}

// Waits until the place's gate has opened in that lap. The launch fails if that takes seconds.
INLINE void await(local ulong *gates, Place place) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} { .reg .pred open, again; .reg .b32 tries;\n"
        "mbarrier.try_wait.parity.shared.b64 open, [%0], %1; @open bra done; mov.b32 tries, 0;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 open, [%0], %1, 1000; @open bra done;\n"
        "add.u32 tries, tries, 1; setp.lt.u32 again, tries, 20000000; @again bra retry; trap;\n"
        "done: } {{ defer[1] }}" :: LOCAL_ADDRESS(gates + place.slot), "r"(place.lap) : "memory");
{% else %}
    barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
}

{# Defines `name`, with which a work-item copies 4, 8 or 16 bytes from `source + offset`, if they are `present`, or else zeros. #}
{% macro small_copy(name, source, bytes) %}
INLINE void {{ name }}(PARAMS, local void *to, int offset, bool present) {
{% if profile.inline_ptx %}
    asm volatile("cp.async.{{ "cg" if bytes == 16 else "ca" }}.shared.global [%0], [%1], {{ bytes }}, %2;"
        :: LOCAL_ADDRESS(to), "l"({{ source }} + offset), "r"(present ? {{ bytes }} : 0) : "memory");
{% else %}
    for (int i = 0; i < {{ bytes // 4 }}; i++) ((local uint *)to)[i] = !present ? 0 : ((global const uint *)({{ source }} + offset))[i];
{% endif %}
}
{% endmacro %}

// A warp copies a block and arrives at `gate` with it.
INLINE void copy_block(local float4 *to, global const void *from, int quads, local ulong *gate) {
{% if profile.inline_ptx %}
    asm volatile("{{ defer[0] }} { .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;\n"
        "@one cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3]; } {{ defer[1] }}"
        :: LOCAL_ADDRESS(to), "l"(from), "r"(16 * quads), LOCAL_ADDRESS(gate) : "memory");
{% else %}
    for (int i = get_local_id(0) % 32; i < quads; i += 32) to[i] = ((global const float4 *)from)[i];
{% endif %}
}
