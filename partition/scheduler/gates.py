"""Finds gated products, as in SwiGLU: two of one left operand, whose results are combined element by element.

They become twins, which one matmul computes with their columns interleaved. Its epilogue then has both sums.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence

from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Expr, Rewriter
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import flatten
from onnxruntime_ep_opencl.partition.ir.inliner import Inliner
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Narrowed,
    Pointwise,
    Position,
    Product,
    TemplateOp,
    Tensor,
    dependencies,
    extents,
    readers_of,
    reads_in,
)
from onnxruntime_ep_opencl.partition.oplib.algebra import replaced, reshape
from onnxruntime_ep_opencl.partition.scheduler.operands import plain_weights, sharing_keys
from onnxruntime_ep_opencl.partition.scheduler.weights import Weights

type Readers = Mapping[Tensor, Sequence[Tensor]]
_LONGEST_CHAIN = 16


def _elementwise_after(tensor: Tensor, readers: Readers) -> set[Tensor]:
    found, latest = {tensor}, {tensor}
    for _ in range(_LONGEST_CHAIN):
        following = (reader for each in latest for reader in readers[each])
        latest = {r for r in following if isinstance(r, Pointwise) and r.size == tensor.size and r not in found}
        found |= latest
    return found


def _meet(first: Tensor, second: Tensor, readers: Readers) -> bool:
    return not _elementwise_after(first, readers).isdisjoint(_elementwise_after(second, readers))


def _half(product: Product, side: int) -> Product:
    (column,) = product.columns
    axis, own = product.position.index(column), ix.Var(extents([column])[0] // 2)
    half = Product(
        replaced(product.shape, axis, own.extent),
        replaced(product.position, axis, own),
        batch=product.batch,
        rows=product.rows,
        columns=[own],
        depth=product.depth,
        left=product.left,
        right=Rewriter({column: own + side * own.extent}).expr(product.right),
        arithmetic=product.arithmetic,
    )
    half.serial, half.node = product.serial + side / 2, product.node
    return half


def _from_half(cut: Narrowed, chain: Sequence[Tensor], product: Product, side: int) -> Expr | None:
    """The body of `cut` with `chain` inlined, unless it reads more than that half of the product."""
    half, axis = _half(product, side), product.position.index(product.columns[0])
    reshaped = reshape(half, cut.shape)  # which can join the half's kernel, as the cut then can
    reshaped.serial = half.serial + (reshaped is not half) / 4

    def element(tensor: Tensor, position: Position) -> Expr:
        if tensor is product:
            column = position[axis] - side * half.shape[axis]
            if ix.never_negative(column) and ix.always_below(column, half.shape[axis]):
                position = replaced(position, axis, column)
                is_reshaped = flatten(position, half.shape) == flatten(cut.vars, cut.shape)
                return reshaped[cut.vars] if is_reshaped else half[position]
        elif tensor in chain and isinstance(tensor, Pointwise):
            return read.body(tensor, position)
        return tensor[position]

    read = Inliner(element)
    body = read.body(cut, cut.vars)
    return None if any(source is product for source, _ in reads_in(body)) else body


def _split_product(product: Product, readers: Readers, roots: Container[Tensor]) -> bool:
    """If its two halves gate one another and nothing else reads it, each gets a product of its own."""
    chain: list[Tensor] = [product]
    while len(users := readers[chain[-1]]) == 1 and len(chain) < _LONGEST_CHAIN:
        if not isinstance(users[0], Pointwise) or users[0].stored or users[0].size != product.size:
            return False
        chain.append(users[0])
    cuts = [cut for cut in users if isinstance(cut, Narrowed) and 2 * cut.size == product.size]
    cuts.sort(key=lambda cut: cut.start != 0)
    if not len(users) == len(cuts) == 2 or any(t in roots for t in chain) or not _meet(cuts[0], cuts[1], readers):
        return False
    weights, columns = plain_weights(product), product.columns
    if weights is None or weights.shape[1] % 8 or len(columns) > 1 or columns[0] not in product.position:
        return False
    first, second = (_from_half(cut, chain, product, side) for side, cut in enumerate(cuts))
    if first is None or second is None:
        return False
    cuts[0].redefine(first)
    cuts[1].redefine(second)
    return True


def _arrangement(product: Product) -> Hashable:
    """Equal for two products whose rows and columns lie alike in their results."""
    loops = [var for var in (*product.rows, *product.columns) if isinstance(var, ix.Var)]
    axes = tuple(product.position.index(var) if var in product.position else var for var in loops)
    return product.shape, axes


def _paired(alike: Iterable[tuple[Hashable, Tensor]], suit: Callable[[Tensor, Tensor], bool]) -> dict[Tensor, Tensor]:
    twins, single = {}, defaultdict[Hashable, list[Tensor]](list)
    for key, tensor in alike:
        if twin := next((other for other in single[key][-_LONGEST_CHAIN:] if suit(other, tensor)), None):
            single[key].remove(twin)
            twins[tensor] = twin
        else:
            single[key].append(tensor)
    return twins


def with_twins(
    roots: Sequence[Tensor], ready: Container[Tensor], weights: Weights
) -> tuple[list[Tensor], dict[Tensor, Tensor]]:
    """The tensors that `roots` need, and the earlier twin of each later one. Template ops name their own kin."""
    tensors = dependencies(roots, ready.__contains__)
    twins = _paired(((t.kin, t) for t in tensors if isinstance(t, TemplateOp) and t.kin is not None), lambda *_: True)
    if weights.profile.is_cpu:  # its launches are cheap, and its vectors lie along the columns
        return tensors, twins
    readers, kept = readers_of(tensors), set(roots)
    if sum(_split_product(tensor, readers, kept) for tensor in tensors if isinstance(tensor, Product)):
        tensors = dependencies(roots, ready.__contains__)
        readers = readers_of(tensors)
    keys = sharing_keys(tensors)

    def suit(first: Tensor, second: Tensor) -> bool:
        views = [keys[first][1], keys[second][1]]
        return views[0].shape[1] % 2 == 0 and _meet(first, second, readers) and weights.fits(views)

    products = (tensor for tensor in tensors if isinstance(tensor, Product) and tensor in keys)
    return tensors, twins | _paired((((keys[each][0], _arrangement(each)), each) for each in products), suit)
