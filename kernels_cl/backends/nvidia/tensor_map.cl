// The tensor memory accelerator fetches whole tiles of the left operand, swizzled, with zeros past its edges.
// It needs a description in global memory, which OpenCL's host has no call for. So one warp of each group writes its own.
INLINE global void *describe_left(PARAMS, local uint *draft) {
    global void *map = {{ buffer(tensor_map.maps, true) }} + 32 * GROUP;
    draft[get_local_id(0) % 32] = 0;
    asm volatile("{{ defer[0] }} { .reg .pred one; bar.warp.sync -1; elect.sync _|one, -1;\n"
{% for field, value in [("rank", 1), ("elemtype", 6), ("swizzle_mode", 3), ("interleave_layout", 0), ("fill_mode", 0),
    ("box_dim", "0, 64"), ("box_dim", "1, %d" % tile.M), ("global_dim", "0, %d" % matmul.K), ("global_dim", "1, %3"),
    ("element_stride", "0, 1"), ("element_stride", "1, 1"), ("global_stride", "0, %d" % (2 * matmul.K)), ("global_address", "%2")] %}
        "@one tensormap.replace.tile.{{ field }}.shared::cta.b1024.b{{ 64 if field in ("global_stride", "global_address") else 32 }} [%1], {{ value }};\n"
{% endfor %}
        "bar.warp.sync -1; tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;\n"
        "fence.proxy.tensormap::generic.acquire.gpu [%0], 128; } {{ defer[1] }}"
        :: "l"(map), LOCAL_ADDRESS(draft), "l"({{ buffer(tensor_map.buffer) }}), "r"({{ size(matmul.M) }}) : "memory");
    return map;
}

// A warp copies 64 k of the tile's rows, and arrives at `mbarrier` with them.
INLINE void copy_plane(local void *to, global void *map, int k, int row, local ulong *mbarrier) {
    asm volatile("{{ defer[0] }} { .reg .pred one; elect.sync _|one, -1; @one mbarrier.arrive.expect_tx.shared.b64 _, [%4], {{ 128 * tile.M }};\n"
        "@one cp.async.bulk.tensor.2d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, { %2, %3 }], [%4]; } {{ defer[1] }}"
        :: LOCAL_ADDRESS(to), "l"(map), "r"(k), "r"(row), LOCAL_ADDRESS(mbarrier) : "memory");
}
