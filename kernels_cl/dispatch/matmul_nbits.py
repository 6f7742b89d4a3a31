"""Chooses the kernels of a matmul with quantised weights, and has the GEMV that every back end can use."""

from onnxruntime_ep_opencl.kernels_cl.backends.protocol import backend_of
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import lane_of
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.dispatch.matmul import matmul_kernels
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows, row_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT32,
    Buffer,
    Expr,
    Store,
    below,
    guarded,
    load,
    named,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul
from onnxruntime_ep_opencl.kernels_cl.specs.matmul_nbits import TILE, MatmulNBits
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_FEW_ROWS = {True: 4, False: 16}  # by whether the device is a CPU
_UNIT = 32  # the values of k that a work-item takes at a time
_CPU_TILES = 8


def matmul_nbits_kernels(matmul: MatmulNBits, profile: Profile) -> list[Kernel]:
    """Where the back end has nothing better, a few rows are a GEMV each and more rows are a tiled matmul."""
    kernels, most_rows = backend_of(profile).nbits_kernels(matmul, profile)
    if most_rows is None:
        return kernels
    rest = ix.at_least(matmul.M, most_rows + 1)
    many = ix.at_least(matmul.M, max(_FEW_ROWS[profile.is_cpu], most_rows) + 1)
    if rest != many:
        kernels.append(_gemv(matmul, profile, (rest if most_rows else 1) - many))
    if many != 0:
        kernels += [kernel.only_if(many) for kernel in _tiled_kernels(matmul, profile)]
    return kernels


def _tiled_kernels(matmul: MatmulNBits, profile: Profile) -> list[Kernel]:
    norm, inverses = matmul.norm, Buffer(FLOAT32, matmul.M)

    def left(_: Index, row: Index, k: Index) -> Expr:
        return matmul.left(row, k) * load(inverses, row) * norm.gain(k) if norm else matmul.left(row, k)

    earlier = [Buffer(FLOAT32, matmul.M * matmul.N) for _ in matmul.weights[1:]]

    def multiply(number: int) -> list[Kernel]:
        def stores(_: Index, row: Index, column: Index, value: Expr) -> list[Store]:
            offset = row * matmul.N + column
            if number < len(earlier):
                return [Store(earlier[number], offset, value)]
            return matmul.stores(row, column, [*(load(buffer, offset) for buffer in earlier), value])

        def right(_: Index, column: Index, k: Index, layout: WeightLayout) -> Expr:
            return matmul.weights[number].at(column, k)

        sizes = matmul.M, matmul.N, matmul.K
        described = Matmul(1, *sizes, left, right, stores, matmul.arithmetic, depth_run=matmul.K)
        return matmul_kernels(described, profile)

    kernels = [kernel for number in range(len(matmul.weights)) for kernel in multiply(number)]
    if norm is None:
        return kernels
    squares = Rows(
        (matmul.M,),
        (matmul.K,),
        [("add", lambda at, _: matmul.left(*at) * matmul.left(*at))],
        element_stores=lambda at, sums: [],
        row_stores=lambda at, sums: [Store(inverses, at[0], norm.inverse(sums[0], matmul.K))],
        interleaved=False,
    )
    return [row_kernel(squares, profile), *kernels]


def _gemv(matmul: MatmulNBits, profile: Profile, enabled: Index) -> Kernel:
    builder, form, norm = KernelBuilder(profile), matmul.weights[0], matmul.norm
    width = TILE if profile.is_cpu else 4
    unit_size, per_word = min(form.block_size, _UNIT), 32 // form.bits
    units, tiles, across = -(-matmul.K // unit_size), -(-matmul.N // TILE), TILE // width
    row, tile, part = ix.Var(matmul.M, "row"), ix.Var(tiles, "tile"), ix.Var(across, "part")
    quad, lane = ix.Var(units * unit_size // 4, "quad"), lane_of(4)
    k = quad * 4 + lane
    builder.load_hook("left", [row, quad], guarded(below(k, matmul.K), matmul.left(row, k), 0), lane)
    if norm:
        builder.load_hook("gain", [quad], guarded(below(k, matmul.K), norm.gain(k), 0), lane)
    word, unit, lane = ix.Var(units * unit_size // per_word, "word"), ix.Var(units, "unit"), lane_of(width)
    in_blocks = tile, unit * unit_size // form.block_size, part * width + lane
    for number, weights in enumerate(matmul.weights):
        builder.load_hook(f"words{number}", [tile, word, part], weights.words(tile, word, part * width + lane), lane)
        builder.load_hook(f"scales{number}", [tile, unit, part], weights.scales(*in_blocks), lane)
        builder.load_hook(f"zeros{number}", [tile, unit, part], weights.zeros(*in_blocks), lane)
    column, squares = ix.Var(matmul.N, "column"), named("squares", FLOAT32)
    sums = [named(f"sum{number}", FLOAT32) for number in range(len(matmul.weights))]
    results = [total * norm.inverse(squares, matmul.K) for total in sums] if norm else sums
    builder.store_hook("store", [row, column], [*sums, squares], matmul.stores(row, column, results))

    turns = -(-units * across // profile.group_size)
    team = 1 if profile.is_cpu else max(-(-units // turns), width)
    tiles_per_group = _CPU_TILES if profile.is_cpu else 1
    groups, words = matmul.M * -(-tiles // tiles_per_group) * enabled, len(sums) * TILE * matmul.K // per_word
    return builder.build(
        "dispatch/gemv_nbits",
        groups,
        team * across,
        name="block_product",
        in_parts=parts_of(groups, access_cycles(words + matmul.K), profile),
        matmul=matmul,
        width=width,
        across=across,
        team=team,
        units=units,
        unit_size=unit_size,
        tiles=tiles,
        tiles_per_group=tiles_per_group,
        bits=form.bits,
        passed=builder.scalar,
        whole_zeros=[weights.has_whole_zeros for weights in matmul.weights],
    )
