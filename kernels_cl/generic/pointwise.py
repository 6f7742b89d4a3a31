"""The pointwise map: every element is computed by itself."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from onnxruntime_ep_opencl.kernels_cl.codegen.emitter import runs_as_vectors
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder, Streaming
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import cycles_of, parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Store, walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

type StoresAt = Callable[[Sequence[Index]], list[Store]]
_FEW_GROUPS = 32  # more of them would read a small input many times over
_CPU_CHUNK = 4096  # elements for each work-item, so that a CPU driver's cost per group vanishes


def pointwise_kernel(shape: Sequence[Index], stores_at: StoresAt, profile: Profile, enabled: Index = 1) -> Kernel:
    """Make the stores for each position in `shape`, whose last axis varies fastest."""
    last = max((axis for axis, extent in enumerate(shape) if extent != 1), default=0)
    if profile.is_cpu:
        if last and shape[last] == 2 and ix.is_multiple(2 * shape[last - 1], profile.lanes):
            last -= 1  # pairs, such as coordinates, are too short for lines of their own
        return _on_cpu(shape, last if last and not _is_flat(shape, stores_at) else 0, stores_at, profile, enabled)
    item, lane, stores = _as_vectors(shape, vector_width(ix.product(shape[last:]), profile), stores_at)
    builder = KernelBuilder(profile)
    builder.store_hook("compute", [item], [], stores, lane)
    group_size = _group_size(item, lane, stores, profile)
    groups, block = ix.ceil_div(item.extent, group_size) * enabled, group_size * builder.emitter(lane).width
    parts = parts_of(groups, cycles_of([], stores, block, profile), profile)
    streaming: Streaming = "all" if size_hint(groups) <= _FEW_GROUPS else "written"
    kernel = builder.build("generic/pointwise", groups, group_size, "", streaming, parts, items=item.extent)
    return replace(kernel, block=block, is_memory_bound=True)


def _group_size(item: ix.Var, lane: Index, stores: Sequence[Store], profile: Profile) -> int:
    """Work-items that gather share cache lines with their neighbours, so they gain from large groups."""
    fills = size_hint(item.extent) >= 4 * profile.gathering_group_size * profile.info.compute_units
    offsets = (node.args[0] for node in walk(*(store.value for store in stores)) if node.op == "load")
    if profile.gathering_group_size and fills and any(_is_scattered(offset, item, lane) for offset in offsets):
        return profile.gathering_group_size
    return min(profile.group_size, 128)


def _is_scattered(offset: Index, item: ix.Var, lane: Index) -> bool:
    fastest = lane if isinstance(lane, ix.Var) else item
    return fastest in ix.free_in(offset - fastest) and fastest in ix.free_in(offset)


def _as_vectors(shape: Sequence[Index], width: int, stores_at: StoresAt) -> tuple[ix.Var, Index, list[Store]]:
    """A vector's number, its lane and its stores. It has `width` lanes if they gain anything, and otherwise one."""
    item, lane = ix.Var(ix.product(shape) // width, "item"), lane_of(width)
    stores = stores_at(unflatten(item * width + lane, shape))
    if width == 1 or runs_as_vectors(*(store.value for store in stores)):
        return item, lane, stores
    return _as_vectors(shape, 1, stores_at)


def _is_flat(shape: Sequence[Index], stores_at: StoresAt) -> bool:
    """Whether an element's number is all that it takes to find its operands."""
    element = ix.Var(ix.product(shape))
    stores = stores_at(unflatten(element, shape))
    nodes = walk(*(store.value for store in stores))
    indices = [*(store.offset for store in stores), *(n.args[0] for n in nodes if n.op in ("load", "test", "index"))]
    return all(element not in ix.free_in(index) or element not in ix.free_in(index - element) for index in indices)


def _on_cpu(shape: Sequence[Index], split: int, stores_at: StoresAt, profile: Profile, enabled: Index) -> Kernel:
    """The axes from `split` on are a line."""
    lines, length = ix.product(shape[:split]), ix.product(shape[split:])
    line, builder = ix.Var(lines, "line"), KernelBuilder(profile)

    def in_line(position: Sequence[Index]) -> list[Store]:
        return stores_at((*unflatten(line, shape[:split]), *position))

    item, lane, stores = _as_vectors(shape[split:], vector_width(length, profile), in_line)
    builder.store_hook("compute", [line, item], [], stores, lane)
    width, whole = builder.emitter(lane).width, 0
    if width < profile.lanes and not ix.always_below(length, profile.lanes):
        item, lane, stores = _as_vectors(shape[split:], profile.lanes, in_line)
        if builder.emitter(lane).needs_no_single_lanes([], stores):
            builder.store_hook("compute_whole", [line, item], [], stores, lane)
            whole = profile.lanes
    pieces, lines_per_group = ix.ceil_div(length, _CPU_CHUNK), ix.maximum(_CPU_CHUNK // ix.maximum(length, 1), 1)
    kernel = builder.build(
        "generic/pointwise_cpu",
        ix.ceil_div(lines, lines_per_group) * pieces * enabled,
        1,
        lines=lines,
        length=length,
        pieces=pieces,
        lines_per_group=lines_per_group,
        chunk=_CPU_CHUNK,
        width=width,
        whole=whole,
    )
    return replace(kernel, is_memory_bound=True)
