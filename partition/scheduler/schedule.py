"""Generates the kernels of fused groups, last first, so that a tensor is stored only if a later kernel reads it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.memo import KernelMemo
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT16, Buffer, Expr, Rewriter, Store, load
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.tensor import (
    Constant,
    HostTensor,
    Input,
    OpaqueOp,
    Pointwise,
    Position,
    Product,
    Reduction,
    Result,
    TemplateOp,
    Tensor,
    dependencies,
    extents,
)
from onnxruntime_ep_opencl.partition.scheduler import costs
from onnxruntime_ep_opencl.partition.scheduler.fusion import Fusion, Group, substituted
from onnxruntime_ep_opencl.partition.scheduler.layouts import Layouts, Storage
from onnxruntime_ep_opencl.partition.scheduler.matmul import matmul_of, merged_groups
from onnxruntime_ep_opencl.partition.scheduler.upload_overlap import Sweep
from onnxruntime_ep_opencl.partition.scheduler.weights import Weights

_CHEAP = 3
_MOST_TAIL_ARGUMENTS = 12


class Schedule:
    """`exported` tensors are stored row-major in the type given, `kept` ones in any order; `ready` ones already are."""

    def __init__(
        self,
        exported: Mapping[Tensor, np.dtype],
        kept: Sequence[Tensor],
        ready: Mapping[Tensor, Storage],
        profile: Profile,
    ) -> None:
        self.profile = profile
        self.storages = dict(ready)
        self.weights, self._memo = Weights(profile), KernelMemo(profile)
        roots = dict.fromkeys([*exported, *kept])
        tensors = dependencies(list(roots), ready.__contains__)
        while True:
            self._layouts = Layouts(self.storages)
            self._fusion = Fusion(tensors, roots, self._layouts, profile.is_cpu)
            if self._fusion.is_settled:
                break
        self._halves = costs.storable_as_halves(tensors, roots)
        for tensor, dtype in exported.items():
            self.storages.setdefault(
                tensor, Storage(Buffer(dtype, tensor.size), tensor.shape, tuple(range(tensor.rank)))
            )
        for tensor in kept:
            self.storage(tensor)
        self.launches: list[tuple[Kernel, list[str], Sweep | None]] = []
        """Each kernel with the nodes behind it."""
        self._sweep: Sweep | None = None
        self._nodes: dict[Tensor, None] = {}
        self._next_rows: Rows | None = None
        """What the launch after the current one does, if it is a row reduction."""
        for groups in reversed(merged_groups(self._fusion)):
            later_nodes, self._nodes = self._nodes, {}
            rows, self._next_rows, self._sweep = self._next_rows, None, None
            is_product = isinstance(groups[0].first, Product)
            kernels = (
                self._products(groups, rows, later_nodes if rows else ()) if is_product else self._generate(groups[0])
            )
            nodes = dict.fromkeys(tensor.node for tensor in sorted(self._nodes, key=lambda tensor: tensor.serial))
            self.launches += [(kernel, [node for node in nodes if node], self._sweep) for kernel in reversed(kernels)]
        self.launches.reverse()

    def storage(self, tensor: Tensor) -> Storage:
        if isinstance(tensor, Constant):
            return self.weights.storage(tensor)
        if tensor not in self.storages:
            dtype = FLOAT16 if tensor in self._halves else tensor.dtype
            buffer = Buffer(tensor.stored_type if isinstance(tensor, Input | Result) else dtype, tensor.size)
            self.storages[tensor] = Storage(buffer, tensor.shape, self._layouts.of(tensor))
        return self.storages[tensor]

    def _is_inlined(self, tensor: Tensor) -> bool:
        """A kernel's member is computed again by a later one if it is a view, or a trifle on a value that is shared."""
        if not isinstance(tensor, Pointwise) or tensor in self.storages:
            return False
        group = self._fusion.homes.get(tensor)
        if group is None or tensor is group.first or tensor.stored:
            return group is None
        is_trifle = len(tensor.reads) == 1 and costs.own_cost(tensor) <= _CHEAP
        return costs.is_view(tensor) or (is_trifle and self._fusion.readers[tensor.sources[0]] > 1)

    def reader(self, special: Callable[[Tensor, Position], Expr | None] | None = None) -> Callable[..., Expr]:
        """Gives elements as expressions of loads. `special` is asked first."""
        done: dict[tuple[Tensor, Position], Expr] = {}

        def read(tensor: Tensor, coordinates: Sequence[Index]) -> Expr:
            position = tuple(0 if n == 1 else at for at, n in zip(coordinates, tensor.shape, strict=True))
            if (tensor, position) not in done:
                value = special(tensor, position) if special else None
                done[tensor, position] = self._element(tensor, position, read) if value is None else value
            return done[tensor, position]

        return read

    def _element(self, tensor: Tensor, position: Position, read: Callable[..., Expr]) -> Expr:
        if isinstance(tensor, HostTensor):
            return tensor.pick(position)
        if isinstance(tensor, Constant) and (value := tensor[position]).op == "const":
            return value
        if isinstance(tensor, Pointwise) and self._is_inlined(tensor):
            return self._body(tensor, position, read)
        storage = self.storage(tensor)
        return load(storage.buffer, storage.offset(position))

    def _body(self, tensor: Pointwise | Reduction, position: Position, read: Callable[..., Expr]) -> Expr:
        self._nodes[tensor] = None
        return Rewriter(dict(zip(tensor.vars, position, strict=True)), read).expr(tensor.body)

    def _member_reader(
        self, group: Group, at: Mapping[Index, Index], given: Mapping[Tensor, Expr]
    ) -> Callable[..., Expr]:
        """A reader for one step of a kernel, where members are at hand."""
        values, place = dict(given), Rewriter(at).index

        def member(tensor: Tensor, _: Position) -> Expr | None:
            if tensor in group.members and tensor not in values:
                assert isinstance(tensor, Pointwise)
                values[tensor] = self._body(tensor, tuple(map(place, group.members[tensor])), read)
            return values.get(tensor)

        read = self.reader(member)
        return read

    def _stores(
        self, group: Group, tensors: Sequence[Tensor], at: Mapping[Index, Index], given: Mapping[Tensor, Expr]
    ) -> list[Store]:
        read, place = self._member_reader(group, at, given), Rewriter(at).index
        stores = []
        for tensor in tensors:
            storage, position = self.storages[tensor], group.members[tensor]
            stores.append(Store(storage.buffer, place(storage.offset(position)), read(tensor, position)))
        return stores

    def _wanted(self, group: Group) -> list[Tensor]:
        return [tensor for tensor in group.members if tensor in self.storages and tensor.size != 0]

    def _products(self, groups: Sequence[Group], rows: Rows | None, rows_nodes: Collection[Tensor]) -> list[Kernel]:
        products: list[Any] = [
            (group.first, partial(self._stores, group, wanted)) for group in groups if (wanted := self._wanted(group))
        ]
        self._nodes |= dict.fromkeys(product for product, _ in products)
        if not products:
            return []
        matmul = matmul_of(products, self.reader, self.weights)
        kernels, covered = self._memo.kernels_with_reduction(matmul, rows)
        self._sweep = Sweep(matmul.M, matmul.accesses)
        if covered != 0:
            later, names, _ = self.launches[-1]
            self.launches[-1] = replace(later, groups=later.groups * (1 - covered)), names, None
        self._nodes = {tensor: None for tensor in self._nodes if tensor not in rows_nodes}
        self._nodes |= dict.fromkeys(rows_nodes if covered == 1 else ())
        return kernels

    def _generate(self, group: Group) -> list[Kernel]:
        first = group.first
        self._nodes[first] = None
        if isinstance(first, OpaqueOp):
            return self._launch(first) if any(result in self.storages for result in first.results) else []
        wanted = self._wanted(group)
        if not wanted:
            return []
        stores = partial(self._stores, group, wanted)
        if isinstance(first, TemplateOp):
            names, template_ops = (
                group.members[first],
                [member for member in group.members if isinstance(member, TemplateOp)],
            )
            self._nodes.update(dict.fromkeys(template_ops))

            def stores_at(at: Sequence[Index], *values: Expr) -> list[Store]:
                return stores(dict(zip(names, at, strict=True)), dict(zip(template_ops, values, strict=True)))

            made = first.generate(self.reader(), stores_at, *template_ops[1:])
            return made if isinstance(made, list) else self._memo.attention_kernels(made)
        if group.frames:
            return [self._rows(group, wanted)]
        shape = extents(group.vars)

        def stores_of(position: Sequence[Index]) -> list[Store]:
            return stores(dict(zip(group.vars, position, strict=True)), {})

        self._sweep = Sweep(ix.product(shape), lambda element: ([], stores_of(ix.unflatten(element, shape))))
        return [pointwise_kernel(shape, stores_of, self.profile)]

    def _launch(self, launch: OpaqueOp) -> list[Kernel]:
        storages = [self.storage(result) for result in launch.results]

        def copy(storage: Storage, source: Tensor) -> Kernel:
            def stores(position: Sequence[Index]) -> list[Store]:
                return [Store(storage.buffer, storage.offset(position), self.reader()(source, position))]

            return pointwise_kernel(source.shape, stores, self.profile)

        copies = [copy(storages[number], source) for number, source in launch.initial.items()]
        return copies + launch.generate(self.reader(), [storage.buffer for storage in storages])

    def _rows(self, group: Group, wanted: Sequence[Tensor]) -> Kernel:
        outer = [var for var in group.vars if var not in group.inner]
        inner = [var for var in group.vars if var in group.inner]
        loops = [*outer, *inner]

        def stores(tensors: Sequence[Tensor], position: Sequence[Index], results: Sequence[Expr]) -> list[Store]:
            at = dict(zip(loops, position, strict=True))
            return self._stores(group, tensors, at, dict(zip(group.frames, results, strict=True)))  # type: ignore[arg-type]

        def term(reduction: Reduction, position: Sequence[Index], results: Sequence[Expr]) -> Expr:
            at, given = dict(zip(loops, position, strict=True)), dict(zip(group.frames, results, strict=False))
            read = self._member_reader(group, at, given)  # type: ignore[arg-type]
            return self._body(reduction, substituted(group.frames[reduction], loops, position), read)

        rows = Rows(
            extents(outer),
            extents(inner),
            [(reduction.combine, partial(term, reduction)) for reduction in group.frames],
            partial(stores, [tensor for tensor in wanted if tensor not in group.per_row]),
            partial(stores, [tensor for tensor in wanted if tensor in group.per_row]),
            interleaved=bool(outer) and group.vars[-1] not in group.inner,
        )
        kernel = self._memo.row_kernel(rows)
        self._next_rows = rows if len(kernel.buffers) + len(kernel.scalars) <= _MOST_TAIL_ARGUMENTS else None
        return kernel
