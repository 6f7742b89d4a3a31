"""Generates the kernels of fused groups, last first, so that a tensor is stored only if a later kernel reads it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.matmul import gemv_sizes
from onnxruntime_ep_opencl.kernels_cl.dispatch.memo import KernelMemo
from onnxruntime_ep_opencl.kernels_cl.generic.pointwise import pointwise_kernel
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import FLOAT16, Buffer, Expr, Rewriter, Store, load
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import unflatten
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile
from onnxruntime_ep_opencl.partition.ir.inliner import Inliner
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
    extents,
)
from onnxruntime_ep_opencl.partition.scheduler import costs
from onnxruntime_ep_opencl.partition.scheduler.assemblies import Assembly, is_aligned
from onnxruntime_ep_opencl.partition.scheduler.fusion import Fusion, Group, substituted
from onnxruntime_ep_opencl.partition.scheduler.gates import with_twins
from onnxruntime_ep_opencl.partition.scheduler.layouts import Layouts, Storage
from onnxruntime_ep_opencl.partition.scheduler.matmul import matmul_of, merged_groups, norm_before, with_norm
from onnxruntime_ep_opencl.partition.scheduler.upload_overlap import Sweep
from onnxruntime_ep_opencl.partition.scheduler.weights import Weights

_CHEAP = 3
_MOST_FUSED_REDUCTION_ARGUMENTS = 12


class Launch(NamedTuple):
    kernel: Kernel
    nodes: list[str]
    """Those that it computes."""
    sweep: Sweep | None = None


def _launches(kernels: Iterable[Kernel], computed: Iterable[Tensor], sweep: Sweep | None = None) -> list[Launch]:
    nodes = dict.fromkeys(tensor.node for tensor in sorted(computed, key=lambda tensor: tensor.serial))
    return [Launch(kernel, [node for node in nodes if node], sweep) for kernel in kernels]


def _stages(fusion: Fusion, weights: Weights, lanes: int) -> list[tuple[list[Group], Group | None]]:
    """The groups in launch order. Products come with the reduction right after them, which they may take on."""
    stages: list[tuple[list[Group], Group | None]] = []
    for groups in merged_groups(fusion, weights.fits, lanes):
        before, reduction = stages[-1] if stages else ([], None)
        if groups[0].frames and before and isinstance(before[0].first, Product) and reduction is None:
            stages[-1] = before, groups[0]
        else:
            stages.append((groups, None))
    return stages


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
        tensors, twins = with_twins(list(roots), ready, self.weights)
        while True:
            self._layouts = Layouts(self.storages)
            self._fusion = Fusion(tensors, twins, roots, exported, self._layouts, profile.is_cpu)
            if self._fusion.is_settled:
                break
        self.readers, self._roots = self._fusion.readers, roots
        self._absorbed: dict[Tensor, Index] = {}
        """For norms, 1 at the sizes at which their readers apply them."""
        self._halves = costs.storable_as_halves(tensors, roots, profile.is_cpu)
        self._windows: dict[Tensor, list[Storage]] = {}
        """Where the pieces of concatenations are written."""
        for assembly in self._fusion.assembler.assemblies:
            self._lay_out(assembly, exported)
        for tensor, dtype in exported.items():
            self.storages.setdefault(
                tensor, Storage(Buffer(dtype, tensor.size), tensor.shape, tuple(range(tensor.rank)))
            )
        for tensor in kept:
            self.storage(tensor)
        self._computed: set[Tensor] = set()
        """By the kernel that is being generated."""
        stages = [self._stage(*stage) for stage in reversed(_stages(self._fusion, self.weights, profile.lanes))]
        self.launches = [launch for stage in reversed(stages) for launch in stage]

    def _lay_out(self, assembly: Assembly, exported: Mapping[Tensor, np.dtype]) -> None:
        """A piece's other readers find it in its window, unless a buffer of its own would be read faster."""
        types = {self._stored_type(tensor) for tensor in assembly.concatenations}
        dtype = exported[assembly.export] if assembly.export else max(types, key=lambda dtype: dtype.itemsize)
        for tensor, storage in assembly.storages(dtype):
            if tensor in assembly.concatenations:
                self.storages[tensor] = storage
                continue
            self._windows.setdefault(tensor, []).append(storage)
            if not assembly.export and dtype == self._stored_type(tensor) and is_aligned(storage):
                self.storages.setdefault(tensor, storage)

    def _stored_type(self, tensor: Tensor) -> np.dtype:
        if isinstance(tensor, Input | Result):
            return tensor.stored_type
        return FLOAT16 if tensor in self._halves else tensor.dtype

    def storage(self, tensor: Tensor) -> Storage:
        if isinstance(tensor, Constant):
            return self.weights.storage(tensor)
        if tensor not in self.storages:
            buffer = Buffer(self._stored_type(tensor), tensor.size)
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
        return costs.is_view(tensor) or (is_trifle and len(self.readers[tensor.sources[0]]) > 1)

    def reader(self, special: Callable[[Tensor, Position], Expr | None] | None = None) -> Inliner:
        """Gives elements as expressions of loads. `special` is asked first."""

        def element(tensor: Tensor, position: Position) -> Expr:
            value = special(tensor, position) if special else None
            return self._element(tensor, position, read) if value is None else value

        read = Inliner(element)
        return read

    def _element(self, tensor: Tensor, position: Position, read: Inliner) -> Expr:
        if isinstance(tensor, HostTensor):
            return tensor.pick(position)
        if isinstance(tensor, Constant):
            return value if (value := tensor[position]).op == "const" else self.weights.element(tensor, position)
        if isinstance(tensor, Pointwise) and self._is_inlined(tensor):
            return self._body(tensor, position, read)
        storage = self.storage(tensor)
        return load(storage.buffer, storage.offset(position))

    def _body(self, tensor: Pointwise | Reduction, position: Position, read: Inliner) -> Expr:
        self._computed.add(tensor)
        return read.body(tensor, position)

    def _member_reader(self, group: Group, at: Mapping[Index, Index], given: Mapping[Tensor, Expr]) -> Inliner:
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
        return [
            Store(storage.buffer, place(storage.offset(group.members[tensor])), read(tensor, group.members[tensor]))
            for tensor in tensors
            for storage in self._destinations(tensor)
        ]

    def _destinations(self, tensor: Tensor) -> list[Storage]:
        own, windows = self.storages.get(tensor), self._windows.get(tensor, [])
        return windows if own is None or own in windows else [own, *windows]

    def _wanted(self, group: Group) -> list[Tensor]:
        return [tensor for tensor in group.members if self._destinations(tensor) and tensor.size != 0]

    def _stage(self, groups: Sequence[Group], reduction: Group | None) -> list[Launch]:
        group, first = groups[0], groups[0].first
        if isinstance(first, Product):
            return self._products(groups, reduction)
        self._computed = {first}
        if isinstance(first, OpaqueOp):
            is_wanted = any(result in self.storages for result in first.results)
            return _launches(self._opaque_op(first) if is_wanted else [], self._computed)
        if not (wanted := self._wanted(group)):
            return []
        if isinstance(first, TemplateOp):
            return _launches(self._template_op(first, group, wanted), self._computed)
        if group.frames:
            return _launches([self._row_kernel(self._rows(group, wanted), wanted)], self._computed)
        shape = extents(group.vars)

        def stores(position: Sequence[Index]) -> list[Store]:
            return self._stores(group, wanted, dict(zip(group.vars, position, strict=True)), {})

        sweep = Sweep(ix.product(shape), lambda element: ([], stores(unflatten(element, shape))))
        return _launches([pointwise_kernel(shape, stores, self.profile)], self._computed, sweep)

    def _row_kernel(self, rows: Rows, wanted: Sequence[Tensor]) -> Kernel:
        kernel = self._memo.row_kernel(rows)
        return kernel.only_if(1 - self._absorbed.get(wanted[0], 0)) if len(wanted) == 1 else kernel

    def _only_feeds(self, tensor: Tensor, products: Container[Tensor]) -> bool:
        others = (reader for reader in self.readers[tensor] if reader not in products)
        return tensor not in self._roots and all(costs.is_view(r) and self._only_feeds(r, products) for r in others)

    def _absorbing_norm(self, matmul: Matmul, products: Sequence[Product]) -> Matmul:
        """A GEMV reads whole rows anyway, so it saves the launch of a norm before it."""
        normed, sizes = norm_before(products[0]), gemv_sizes(matmul, self.profile)
        if normed is None or sizes == 0 or normed not in self._fusion.homes or not self._only_feeds(normed, products):
            return matmul
        self._absorbed[normed] = sizes
        return with_norm(matmul, products[0], normed, self.reader())

    def _products(self, groups: Sequence[Group], reduction: Group | None) -> list[Launch]:
        """The reduction keeps a kernel of its own for the sizes at which the matmul does not cover it."""
        rows, separate, reduced = None, [], set[Tensor]()
        if reduction and (wanted := self._wanted(reduction)):
            self._computed = reduced = {reduction.first}
            rows = self._rows(reduction, wanted)
            separate = [kernel := self._row_kernel(rows, wanted)]
            if len(kernel.buffers) + len(kernel.scalars) > _MOST_FUSED_REDUCTION_ARGUMENTS:
                rows = None
        needed = [(group, partial(self._stores, group, wanted)) for group in groups if (wanted := self._wanted(group))]
        if not needed:
            return _launches(separate, reduced)
        products = [product for group, _ in needed for product in group.products]
        self._computed = {*products}
        matmul = self._absorbing_norm(matmul_of(needed, self.reader, self.weights), products)
        kernels, covered = self._memo.kernels_with_reduction(matmul, rows)
        self.weights.tied.confirm(kernels)
        computed = self._computed | reduced if covered == 1 else self._computed - (reduced if rows else set())
        return [
            *_launches(kernels, computed, Sweep(matmul.M, matmul.accesses)),
            *_launches([kernel.only_if(1 - covered) for kernel in separate], reduced),
        ]

    def _template_op(self, first: TemplateOp, group: Group, wanted: Sequence[Tensor]) -> list[Kernel]:
        template_ops = [member for member in group.members if isinstance(member, TemplateOp)]
        self._computed.update(template_ops)

        def stores(at: Sequence[Index], *values: Expr) -> list[Store]:
            place, given = zip(group.members[first], at, strict=True), zip(template_ops, values, strict=True)
            return self._stores(group, wanted, dict(place), dict(given))

        made = first.generate(self.reader(), stores, *template_ops[1:])
        return made if isinstance(made, list) else self._memo.attention_kernels(made)

    def _opaque_op(self, launch: OpaqueOp) -> list[Kernel]:
        storages = [self.storage(result) for result in launch.results]

        def copy(storage: Storage, source: Tensor) -> Kernel:
            def stores(position: Sequence[Index]) -> list[Store]:
                return [Store(storage.buffer, storage.offset(position), self.reader()(source, position))]

            return pointwise_kernel(source.shape, stores, self.profile)

        copies = [copy(storages[number], source) for number, source in launch.initial.items()]
        return copies + launch.generate(self.reader(), [storage.buffer for storage in storages])

    def _rows(self, group: Group, wanted: Sequence[Tensor]) -> Rows:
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

        return Rows(
            extents(outer),
            extents(inner),
            [(reduction.combine, partial(term, reduction)) for reduction in group.frames],
            partial(stores, [tensor for tensor in wanted if tensor not in group.per_row]),
            partial(stores, [tensor for tensor in wanted if tensor in group.per_row]),
            interleaved=bool(outer) and group.vars[-1] not in group.inner,
        )
