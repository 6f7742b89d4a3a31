"""The pointwise map: every element is computed by itself."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.emitter import runs_as_vectors
from onnxruntime_ep_opencl.kernels_cl.expr import Store
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder, lane_of
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile

_CPU_CHUNK = 256  # vectors for each work-item, so that a CPU driver's cost per group vanishes


def vector_width(extent: Index, profile: Profile) -> int:
    """The widest vector that divides `extent`."""
    return next((width for width in (16, 8, 4) if width <= profile.lanes and ix.is_multiple(extent, width)), 1)


def pointwise_kernel(
    shape: Sequence[Index], stores_at: Callable[[Sequence[Index]], list[Store]], profile: Profile, enabled: Index = 1
) -> Kernel:
    """Make the stores for each position in `shape`, whose last axis varies fastest."""
    count = ix.product(shape)
    width = vector_width(next((extent for extent in reversed(shape) if extent != 1), 1), profile)
    while True:
        item, lane = ix.Var(count // width, "item"), lane_of(width)
        stores = stores_at(ix.unflatten(item * width + lane, shape))
        if width == 1 or runs_as_vectors(*(store.value for store in stores)):
            break
        width = 1
    builder = KernelBuilder(profile)
    builder.store_hook("compute", [item], [], stores, lane)
    chunk, group_size = (_CPU_CHUNK, 1) if profile.is_cpu else (1, min(profile.group_size, 128))
    groups = ix.ceil_div(item.extent, chunk * group_size) * enabled
    return builder.build("pointwise", groups, group_size, items=item.extent, chunk=chunk)
