"""The tile step for any GPU: multiply-adds on register tiles, fed through local memory."""

from dataclasses import dataclass, replace

from onnxruntime_ep_opencl.kernels_cl import index as ix
from onnxruntime_ep_opencl.kernels_cl.contraction import EXACT_RUN, Contraction, Packing
from onnxruntime_ep_opencl.kernels_cl.emitter import c_type
from onnxruntime_ep_opencl.kernels_cl.expr import Buffer, Expr, Store, load
from onnxruntime_ep_opencl.kernels_cl.index import Index
from onnxruntime_ep_opencl.kernels_cl.kernel import Kernel, KernelBuilder, lane_of
from onnxruntime_ep_opencl.kernels_cl.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.profiles import Profile

_PACKING = Packing(32, 1)


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    item_rows: int
    item_columns: int
    teams: int = 1
    """Parts of the work-group that each take a share of `depth`."""

    @property
    def group_size(self) -> int:
        return self.rows // self.item_rows * (self.columns // self.item_columns) * self.teams

    @property
    def local_floats(self) -> int:
        operands = 2 * self.depth * (self.rows + 4 + self.columns)
        return max(operands, self.teams * self.rows * self.columns if self.teams > 1 else 0)

    def fits(self, profile: Profile) -> bool:
        return (
            self.group_size <= profile.group_size
            and 4 * self.local_floats <= profile.local_bytes
            and max(self.rows, self.columns) <= profile.largest_tile
        )

    def count(self, product: Contraction) -> Index:
        return product.batch * ix.ceil_div(product.rows, self.rows) * ix.ceil_div(product.columns, self.columns)


_SMALLEST = Tile(16, 16, 4, 4, 4)
_LARGE = (Tile(128, 128, 8, 8, 8), Tile(128, 64, 16, 8, 4), Tile(64, 64, 16, 4, 4), Tile(64, 64, 8, 8, 4))
_LARGE += (Tile(64, 32, 16, 4, 4), Tile(32, 32, 16, 4, 4), _SMALLEST)
_SMALL = (Tile(32, 32, 32, 4, 4, teams=4), Tile(32, 32, 16, 4, 4, teams=2), Tile(32, 32, 16, 4, 4), _SMALLEST)


def _large_tile(product: Contraction, profile: Profile) -> Tile:
    def cost(tile: Tile) -> float:
        """Time in rounds of two groups on each compute unit; smaller register tiles read local memory more."""
        groups = tile.count(product)
        resident = 2 * profile.info.compute_units * 256 // tile.group_size
        if isinstance(groups, int):
            rounds = max(-(-2 * groups // resident) / 2, 0.6)
        else:
            rounds = ix.ceil_div(ix.typical(product.columns), tile.columns) / tile.rows / resident
        return rounds * resident * tile.rows * tile.columns * (1 + 3 / tile.item_rows + 3 / tile.item_columns)

    return min((tile for tile in _LARGE if tile.fits(profile) or tile is _SMALLEST), key=cost)


def portable_kernels(product: Contraction, profile: Profile) -> list[Kernel]:
    large = _large_tile(product, profile)
    small = next(tile for tile in _SMALL if tile.fits(profile) or tile is _SMALLEST)
    is_large = ix.at_least(small.count(product), 4 * profile.info.compute_units)
    kernels = [] if is_large == 0 else [_kernel(product, large, profile, is_large)]
    if is_large == 1:
        return kernels
    groups, splits = small.count(product), 1
    if isinstance(groups, int) and isinstance(product.depth, int):
        splits = min(2 * profile.info.compute_units // groups, product.depth // 256, 16)
    return kernels + (
        _split(product, small, splits, profile) if splits > 1 else [_kernel(product, small, profile, 1 - is_large)]
    )


def _split(product: Contraction, tile: Tile, splits: int, profile: Profile) -> list[Kernel]:
    """Too few tiles to fill the device: sum parts of the depth side by side, then add the parts."""
    shape = (product.batch, product.rows, product.columns)
    partial = Buffer(product.result_type, splits * ix.product(shape))

    def offset(part: Index, batch: Index, row: Index, column: Index) -> Index:
        return ix.flatten((batch, part, row, column), (product.batch, splits, *shape[1:]))

    def keep(batch: Index, row: Index, column: Index, value: Expr) -> list[Store]:
        return [Store(partial, offset(batch % splits, batch // splits, row, column), value)]

    def finish(position: tuple[Index, ...]) -> list[Store]:
        first, *others = (load(partial, offset(part, *position)) for part in range(splits))
        return product.stores(*position, sum(others, first))

    parts = replace(product, batch=product.batch * splits, stores=keep)
    return [_kernel(product, tile, profile, 1, parts), pointwise_kernel(shape, finish, profile)]


def _kernel(
    product: Contraction, tile: Tile, profile: Profile, enabled: Index, parts: Contraction | None = None
) -> Kernel:
    parts = parts or product
    builder = KernelBuilder(profile)
    row_tiles, column_tiles = ix.ceil_div(product.rows, tile.rows), ix.ceil_div(product.columns, tile.columns)
    steps = ix.ceil_div(product.depth, tile.depth)
    batch, step, lane = ix.Var(product.batch, "batch"), ix.Var(steps, "step"), lane_of(4)
    row, quad = ix.Var(row_tiles * tile.rows, "row"), ix.Var(tile.depth // 4, "quad")
    left = product.left_at(batch, row, step * tile.depth + quad * 4 + lane)
    builder.load_hook("left", [batch, row, step, quad], left, lane)
    quad, k = ix.Var(column_tiles * (tile.columns // 4), "quad"), ix.Var(tile.depth, "k")
    right = product.right_at(batch, quad * 4 + lane, step * tile.depth + k, _PACKING)
    builder.load_hook("right", [batch, quad, step, k], right, lane)
    splits = 1 if parts is product else ix.typical(parts.batch // product.batch)
    return builder.build(
        "contraction_portable",
        tile.count(parts) * enabled,
        tile.group_size,
        product=product,
        tile=tile,
        row_tiles=row_tiles,
        column_tiles=column_tiles,
        steps=steps,
        splits=splits,
        steps_per_split=ix.ceil_div(steps, splits),
        run_steps=EXACT_RUN // tile.depth if product.arithmetic == "exact" else 0,
        store_width=parts.define_store(builder, widest=4),
        sum_type=c_type(product.result_type),
    )
