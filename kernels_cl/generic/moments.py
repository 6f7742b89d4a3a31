"""The mean and the squared deviations of each channel of large images, in parts, with one pass in memory order."""

from collections.abc import Callable, Sequence

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of, power_of_two_from, vector_width
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import cycles_of, parts_of
from onnxruntime_ep_opencl.kernels_cl.generic.memory_order import memory_order
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.evaluation import size_hint
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT32, Buffer, Expr, Store, named
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_FEWEST_PIXELS = 64
_GROUPS_PER_UNIT = 4
_GROUP_CHANNELS = 128


def part_count(shape: Sequence[Index], profile: Profile) -> Index:
    """Enough parts of the pixels of [image, channel, pixel] to fill the device."""
    images, channels, pixels = shape
    groups = ix.maximum(images * ix.ceil_div(channels, _GROUP_CHANNELS), 1)
    wanted = ix.ceil_div(_GROUPS_PER_UNIT * profile.info.compute_units, groups)
    return ix.as_size(ix.maximum(ix.minimum(wanted, pixels // _FEWEST_PIXELS), 1))


def moments_kernel(
    shape: Sequence[Index],
    element: Callable[[Sequence[Index]], Expr],
    means: Buffer,
    deviations: Buffer,
    profile: Profile,
) -> Kernel:
    """Fills both buffers by [image, channel, part]. All parts but the last ones have as many pixels."""
    images, channels, pixels = shape
    order, parts = memory_order(shape, element), part_count(shape, profile)
    is_channel_last = order.index(1) > order.index(2) and channels != 1
    width = vector_width(channels, profile) if is_channel_last else 1
    widest = _GROUP_CHANNELS // 4 if is_channel_last else profile.group_size // 32
    across = max(min(power_of_two_from(size_hint(channels // width)), widest), 1)

    builder, lane = KernelBuilder(profile), lane_of(width)
    image, vector = ix.Var(images, "image"), ix.Var(channels // width, "vector")
    pixel, part, channel = ix.Var(pixels, "pixel"), ix.Var(parts, "part"), vector * width + lane
    builder.load_hook("element", [image, vector, pixel], value := element((image, channel, pixel)), lane)
    results = [named("mean", FLOAT32, lane), named("deviations", FLOAT32, lane)]
    offset = flatten((image, channel, part), (images, channels, parts))
    stores = [Store(means, offset, results[0]), Store(deviations, offset, results[1])]
    builder.store_hook("store", [image, vector, part], results, stores, lane)
    columns, share = ix.ceil_div(vector.extent, across), ix.ceil_div(pixels, parts)
    groups, turns = images * parts * columns, ix.ceil_div(share * across, profile.group_size)
    return builder.build(
        "generic/moments",
        groups,
        profile.group_size,
        streaming="all",
        in_parts=parts_of(groups, turns * cycles_of([value], [], profile.group_size * width, profile), profile),
        vectors=vector.extent,
        pixels=pixels,
        share=share,
        parts=parts,
        columns=columns,
        width=width,
        across=across,
        is_channel_last=is_channel_last,
    )
