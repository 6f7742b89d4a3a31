"""Flash attention for any GPU, and how a work-group divides its queries and keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxruntime_ep_opencl.kernels_cl.backends.portable.tile import MULTIPLIERS
from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import parts_of
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention, define_quads, define_visible
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_CYCLES_PER_PRODUCT = 4  # a cautious guess


class Layout(NamedTuple):
    """Local memory, in vectors of four floats. An odd pitch puts neighbouring rows in different banks."""

    pitch: int
    weight_pitch: int
    queries: int
    keys_or_weights: int
    values: int


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    keys: int
    item_rows: int
    across: int
    """Work-items that share a row."""

    @property
    def down(self) -> int:
        return self.rows // self.item_rows

    @property
    def group_size(self) -> int:
        return self.down * self.across

    def layout(self, depth: int, columns: int) -> Layout:
        pitch, weight_pitch = -(-depth // 4) | 1, self.keys // 4 | 1
        shared = max(self.keys * pitch, self.rows * weight_pitch)
        return Layout(pitch, weight_pitch, self.rows * pitch, shared, self.keys * -(-columns // 4))

    def fits(self, depth: int, columns: int, profile: Profile) -> bool:
        layout = self.layout(depth, columns)
        floats = 4 * (layout.queries + layout.keys_or_weights + layout.values) + self.rows * (self.across + 1)
        return self.group_size <= profile.group_size and 4 * floats <= profile.local_bytes

    def results(self, columns: int) -> int:
        """The scores and sums that a work-item holds."""
        return self.item_rows * (self.keys + columns) // self.across


_SMALL = (AttentionTile(16, 32, 1, 8), AttentionTile(16, 16, 1, 4), AttentionTile(8, 8, 1, 2))
_NARROW = AttentionTile(8, 32, 1, 8)
_FOR_MANY_ROWS = (AttentionTile(32, 64, 2, 8), AttentionTile(32, 32, 2, 8), AttentionTile(16, 32, 2, 8), *_SMALL)
_FOR_FEW_ROWS = (AttentionTile(16, 64, 1, 8), *_SMALL)
"""The first that fits is taken. Few rows are spread over more groups, so that they fill the device."""


def _choose(tiles: Sequence[AttentionTile], attention: Attention, profile: Profile) -> AttentionTile | None:
    columns = attention.value_dim
    fitting = [tile for tile in (*tiles, _NARROW) if tile.fits(attention.head_dim, columns, profile)]
    if profile.is_short_of_registers:
        fitting.sort(key=lambda tile: max(tile.results(columns), profile.registers // 4 - 4))
    return next(iter(fitting), None)


def portable_attention(attention: Attention, profile: Profile) -> list[Kernel]:
    large, small = (_choose(tiles, attention, profile) for tiles in (_FOR_MANY_ROWS, _FOR_FEW_ROWS))
    if large is None or small is None:
        return []
    is_full = attention.fills(profile)
    tiles = {large: 1} if large == small else {large: is_full, small: 1 - is_full}
    return [_kernel(attention, profile, enabled, tile) for tile, enabled in tiles.items() if enabled != 0]


def _kernel(attention: Attention, profile: Profile, enabled: Index, tile: AttentionTile) -> Kernel:
    builder = KernelBuilder(profile)
    define_visible(builder, attention)
    store_width = define_quads(builder, attention, -(-attention.head_dim // 4) * 4, -(-attention.value_dim // 4) * 4)
    blocks = ix.ceil_div(attention.queries, tile.rows)
    groups, products = attention.batch * blocks * enabled, tile.rows * (attention.head_dim + attention.value_dim)
    return builder.build(
        "backends/portable/attention",
        groups,
        tile.group_size,
        name="attention_portable",
        in_parts=parts_of(groups, attention.keys * -(-products * _CYCLES_PER_PRODUCT // MULTIPLIERS), profile),
        attention=attention,
        tile=tile,
        layout=tile.layout(attention.head_dim, attention.value_dim),
        blocks=blocks,
        passed=builder.scalar,
        store_width=store_width,
        sum_type="float",
    )
