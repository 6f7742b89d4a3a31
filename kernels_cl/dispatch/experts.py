"""A mixture of experts, which reads only the weights of the experts that were chosen.

For one token, the chosen matrices are one wide GEMV and then one deep one. More tokens are sorted into blocks that each
have one expert, and those are the batch of a tiled matmul.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel, KernelBuilder
from onnxruntime_ep_opencl.kernels_cl.codegen.vectors import power_of_two_from
from onnxruntime_ep_opencl.kernels_cl.codegen.watchdog import access_cycles, parts_of
from onnxruntime_ep_opencl.kernels_cl.dispatch.matmul import matmul_kernels
from onnxruntime_ep_opencl.kernels_cl.dispatch.matmul_nbits import matmul_nbits_kernels
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows, row_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import (
    FLOAT16,
    FLOAT32,
    INT32,
    Arithmetic,
    Buffer,
    Expr,
    Store,
    load,
    to_index,
)
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul, Norm
from onnxruntime_ep_opencl.kernels_cl.specs.matmul_nbits import TILE, BlockWeights, MatmulNBits
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

type Element = Callable[[Index, Index], Expr]
type Matrix = BlockWeights | Element
"""By column and k. The columns of each expert follow those of the one before."""
MOST_EXPERTS = 2048
_TYPICAL_TOKENS, _BLOCK_ROWS = 512, (16, 64)


@dataclass(frozen=True)
class Experts:
    """Quantised matrices have whole tiles of columns and whole blocks of k."""

    tokens: Index
    count: int
    chosen: int
    width: int
    inner: int
    x: Element
    norm: Norm | None
    """Only for quantised matrices."""
    score: Element
    """By token and expert. The highest are chosen, and their softmax mixes the results."""
    mixing: Element | None
    """In place of that softmax."""
    normalises: bool
    """Whether the chosen experts' weights are made to add up to 1."""
    first: Sequence[Matrix]
    activation: Callable[[Index, Index, Sequence[Expr]], Expr]
    """Of an expert, a column, and the sum for each of the `first`."""
    second: Matrix
    bias: Element | None
    stores: Callable[[Index, Index, Expr], list[Store]]
    arithmetic: Arithmetic


@dataclass(frozen=True)
class _Routes:
    """By pair: a token and one of its choices."""

    task: Experts
    experts: Buffer
    weights: Buffer

    def expert(self, pair: Index) -> Index:
        return to_index(load(self.experts, pair), self.task.count)

    def mixed(self, token: Index, term: Callable[[Index], Expr]) -> Expr:
        pairs = [token * self.task.chosen + choice for choice in range(self.task.chosen)]
        return reduce(add, (load(self.weights, pair) * term(pair) for pair in pairs))

    def stores(self, token: Index, column: Index, total: Expr) -> list[Store]:
        if bias := self.task.bias:
            total += self.mixed(token, lambda pair: bias(self.expert(pair), column))
        return self.task.stores(token, column, total)


def experts_kernels(task: Experts, profile: Profile) -> list[Kernel]:
    routes = _Routes(task, *(Buffer(dtype, task.tokens * task.chosen) for dtype in (INT32, FLOAT32)))
    several = ix.at_least(task.tokens, 2)
    variants = (_one_token, ix.at_least(task.tokens, 1) - several), (_in_blocks, several)
    kernels = [kernel.only_if(on) for variant, on in variants if on != 0 for kernel in variant(routes, profile)]
    return [_routing(routes, profile), *kernels]


def _routing(routes: _Routes, profile: Profile) -> Kernel:
    task, builder = routes.task, KernelBuilder(profile)
    token, expert = ix.Var(task.tokens, "token"), ix.Var(task.count, "expert")
    builder.load_hook("score", [token, expert], task.score(token, expert))
    if task.mixing:
        builder.load_hook("mixing", [token, expert], task.mixing(token, expert))
    group_size = min(power_of_two_from(task.count), profile.group_size)
    parts = parts_of(task.tokens, 3 * access_cycles(task.count) + task.count**2 // 4, profile)
    return builder.build("dispatch/route_experts", task.tokens, group_size, in_parts=parts, task=task, routes=routes)


def _element(matrix: Matrix) -> Element:
    return matrix.at if isinstance(matrix, BlockWeights) else matrix


def _gemv(
    matrices: Sequence[Matrix],
    sizes: tuple[int, int],
    first_column: Callable[[Index, Index], Index],
    own_sizes: tuple[int, int],
    left: Callable[[Index], Expr],
    stores: Callable[[Index, Sequence[Expr]], list[Store]],
    arithmetic: Arithmetic,
    profile: Profile,
    norm: Norm | None = None,
) -> list[Kernel]:
    """Of N by K `sizes`, pieced together from matrices of `own_sizes`. `first_column` is asked by place along each."""
    (N, K), (columns, depth) = sizes, own_sizes
    quantised = [matrix for matrix in matrices if isinstance(matrix, BlockWeights)]
    if not quantised:

        def term(matrix: Matrix, at: Sequence[Index], _: object) -> Expr:
            column, k = at
            return left(k) * _element(matrix)(first_column(column // columns, k // depth) + column % columns, k % depth)

        terms = [("add", partial(term, matrix)) for matrix in matrices]
        rows = Rows((N,), (K,), terms, lambda at, sums: [], lambda at, sums: stores(at[0], sums), interleaved=False)
        return [row_kernel(rows, profile)]

    def pieced(table: Callable[[Index, Index, Index], Expr], step: int) -> Callable[[Index, Index, Index], Expr]:
        tiles, length = columns // TILE, depth // step
        return lambda tile, at, place: table(
            first_column(tile // tiles, at // length) // TILE + tile % tiles, at % length, place
        )

    weights = [
        replace(
            form,
            words=pieced(form.words, 32 // form.bits),
            scales=pieced(form.scales, form.block_size),
            zeros=pieced(form.zeros, form.block_size),
        )
        for form in quantised
    ]
    matmul = MatmulNBits(
        1, N, K, lambda _, k: left(k), norm, weights, lambda _, column, sums: stores(column, sums), arithmetic
    )
    return matmul_nbits_kernels(matmul, profile)


def _one_token(routes: _Routes, profile: Profile) -> list[Kernel]:
    task = routes.task
    width, inner, joined = task.width, task.inner, task.chosen * task.inner
    hidden = Buffer(FLOAT32, joined)

    def activated(column: Index, sums: Sequence[Expr]) -> list[Store]:
        value = task.activation(routes.expert(column // inner), column % inner, sums)
        return [Store(hidden, column, value * load(routes.weights, column // inner))]

    gemv = partial(_gemv, arithmetic=task.arithmetic, profile=profile)
    return gemv(
        task.first,
        (joined, width),
        lambda choice, _: routes.expert(choice) * inner,
        (inner, width),
        partial(task.x, 0),
        activated,
        norm=task.norm,
    ) + gemv(
        [task.second],
        (width, joined),
        lambda _, choice: routes.expert(choice) * width,
        (width, inner),
        partial(load, hidden),
        lambda column, sums: routes.stores(0, column, sums[0]),
    )


def _normalising(task: Experts, norm: Norm, target: Buffer, profile: Profile) -> Kernel:
    def stores(at: Sequence[Index], sums: Sequence[Expr]) -> list[Store]:
        token, k = at
        return [Store(target, token * task.width + k, task.x(*at) * norm.inverse(sums[0], task.width) * norm.gain(k))]

    def square(at: Sequence[Index], _: object) -> Expr:
        return task.x(*at) * task.x(*at)

    rows = Rows((task.tokens,), (task.width,), [("add", square)], stores, lambda at, sums: [], interleaved=False)
    return row_kernel(rows, profile)


def _in_blocks(routes: _Routes, profile: Profile) -> list[Kernel]:
    """The rows that fill up an expert's last block, and the blocks that are left over, compute what nobody reads."""
    task, (fewest, most) = routes.task, _BLOCK_ROWS
    width, inner, pairs = task.width, task.inner, task.tokens * task.chosen
    rows = min(max(power_of_two_from(_TYPICAL_TOKENS * task.chosen // task.count), fewest), most)
    blocks = ix.as_size((pairs + ix.minimum(pairs, task.count) * (rows - 1)) // rows)
    owners, sources, places = Buffer(INT32, blocks), Buffer(INT32, blocks * rows), Buffer(INT32, pairs)
    tables: dict[str, Any] = {"experts": routes.experts, "owners": owners, "sources": sources, "places": places}
    sorting = KernelBuilder(profile).build(
        "dispatch/sort_by_expert", 1, profile.group_size, task=task, pairs=pairs, blocks=blocks, rows=rows, **tables
    )

    def owner(block: Index) -> Index:
        return to_index(load(owners, block), task.count)

    def multiply(
        left: Element, matrix: Matrix, N: int, K: int, target: Buffer, finish: Callable[..., Expr] | None = None
    ) -> list[Kernel]:
        def stores(block: Index, row: Index, column: Index, value: Expr) -> list[Store]:
            offset = (block * rows + row) * N + column
            return [Store(target, offset, finish(owner(block), column, offset, value) if finish else value)]

        matmul = Matmul(
            *(blocks, rows, N, K),
            left=lambda block, row, k: left(block * rows + row, k),
            right=lambda block, column, k, _: _element(matrix)(owner(block) * N + column, k),
            stores=stores,
            arithmetic=task.arithmetic,
            depth_run=K,
        )
        return matmul_kernels(matmul, profile)

    def gathered(row: Index, k: Index) -> Expr:
        token = to_index(load(sources, row), task.tokens)
        return load(normed, token * width + k) if task.norm else task.x(token, k)

    def activated(expert: Index, column: Index, offset: Index, value: Expr) -> Expr:
        return task.activation(expert, column, [*(load(buffer, offset) for buffer in earlier), value])

    def combined(at: Sequence[Index]) -> list[Store]:
        token, column = at
        total = routes.mixed(token, lambda pair: load(results, to_index(load(places, pair), padded) * width + column))
        return routes.stores(token, column, total)

    padded = blocks * rows
    earlier = [Buffer(FLOAT32, padded * inner) for _ in task.first[1:]]
    operand_type = FLOAT16 if task.arithmetic == "fp16" else FLOAT32
    normed, hidden = Buffer(operand_type, task.tokens * width), Buffer(operand_type, padded * inner)
    results, kernels = Buffer(FLOAT32, padded * width), [sorting]
    kernels += [_normalising(task, task.norm, normed, profile)] if task.norm else []
    for matrix, buffer in zip(task.first, earlier, strict=False):
        kernels += multiply(gathered, matrix, inner, width, buffer)
    kernels += multiply(gathered, task.first[-1], inner, width, hidden, activated)
    kernels += multiply(lambda row, k: load(hidden, row * inner + k), task.second, width, inner, results)
    return [*kernels, pointwise_kernel((task.tokens, width), combined, profile)]
