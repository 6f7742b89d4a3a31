"""Layers repeat, so a kernel whose description differs from an earlier one's only in its buffers is not made again."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from onnxruntime_ep_opencl.kernels_cl.codegen.kernel import Kernel
from onnxruntime_ep_opencl.kernels_cl.dispatch.attention import attention_kernels
from onnxruntime_ep_opencl.kernels_cl.dispatch.matmul import kernels_with_reduction
from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows, row_kernel
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import Buffer, Expr, Store
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.recursion import Trampoline
from onnxruntime_ep_opencl.kernels_cl.specs.attention import Attention
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul
from onnxruntime_ep_opencl.kernels_cl.specs.weight_layout import WeightLayout
from onnxruntime_ep_opencl.kernels_cl.target.capabilities import Profile

_NESTED_NODES = 32


class _Form:
    """Expressions written out in full, with variables and buffers numbered as they first appear."""

    def __init__(self, *description: Any) -> None:
        self.buffers: list[Buffer] = []
        self._numbers: dict[Any, tuple[int]] = {}
        self._parts: list[Hashable] = []
        self._fill = Trampoline(_NESTED_NODES).fill
        self.add(*description)

    def add(self, *description: Any) -> None:
        self._parts.append(self._spell(description))

    @property
    def key(self) -> Hashable:
        return tuple(self._parts)

    def _spell(self, node: Any) -> Hashable:
        if isinstance(node, (tuple, list)):  # a union would be built anew for each node
            return "list", *map(self._spell, node)
        if not (isinstance(node, (Expr, Buffer, Store)) or (isinstance(node, ix.Poly) and node.free)):
            return node
        return self._numbers.get(node) or self._fill(self._numbers, node, self._numbered, node)

    def _numbered(self, node: Expr | Buffer | Store | ix.Poly) -> tuple[int]:
        self._parts.append(self._parts_of(node))
        return (len(self._parts),)

    def _parts_of(self, node: Expr | Buffer | Store | ix.Poly) -> Hashable:
        match node:
            case Expr():
                attr = node.attr.tobytes() if node.op == "const" else self._spell(node.attr)  # 0.0 is not -0.0
                return node.op, node.dtype, attr, *map(self._spell, node.args)
            case Buffer():
                self.buffers.append(node)
                return "buffer", node.dtype, node.size, node.zeroed
            case Store():
                return self._spell(("store", node.buffer, node.offset, node.value, node.condition))
            case ix.Var():
                return self._spell(("var", node.extent, node.name))
            case ix.Value():
                return self._spell(("value", node.expr, node.extent))
            case ix.Op():
                return self._spell((node.kind, node.left, node.right))
        return "sum", *((count, *map(self._spell, atoms)) for atoms, count in node.terms.items())


def _with_buffers(kernels: Sequence[Kernel], old: Sequence[Buffer], new: Sequence[Buffer]) -> list[Kernel]:
    """Buffers that no description names are scratch space, of which the copies get their own."""
    twins = dict(zip(old, new, strict=True))
    for buffer in (buffer for kernel in kernels for buffer in kernel.buffers):
        if buffer not in twins:
            assert buffer.zeroed or any(buffer in kernel.written for kernel in kernels)
            twins[buffer] = buffer if buffer.zeroed else replace(buffer)
    return [
        replace(
            kernel,
            arguments={twins[buffer]: name for buffer, name in kernel.arguments.items()},
            written=frozenset(twins[buffer] for buffer in kernel.written),
        )
        for kernel in kernels
    ]


class KernelMemo:
    """Generates the kernels of one plan."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._variables = cache(lambda *extents: [*map(ix.Var, extents)])
        self._made: dict[Hashable, tuple[list[Kernel], list[Buffer], Index]] = {}
        self._layouts: dict[Hashable, dict[WeightLayout, None]] = {}

    def _recalled(self, form: _Form) -> tuple[list[Kernel], Index]:
        kernels, buffers, covered = self._made[form.key]
        return _with_buffers(kernels, buffers, form.buffers), covered

    def _once(self, description: Any, generate: Callable[[], list[Kernel]]) -> list[Kernel]:
        form = _Form(description)
        if form.key not in self._made:
            self._made[form.key] = generate(), form.buffers, 0
        return self._recalled(form)[0]

    def row_kernel(self, rows: Rows) -> Kernel:
        return self._once(rows.description, lambda: [row_kernel(rows, self._profile)])[0]

    def attention_kernels(self, attention: Attention) -> list[Kernel]:
        return self._once(attention.description, lambda: attention_kernels(attention, self._profile))

    def kernels_with_reduction(self, matmul: Matmul, rows: Rows | None) -> tuple[list[Kernel], Index]:
        """The right operand can be described only once it is known how these sizes have their weights packed."""
        batch, row, column, k = self._variables(matmul.batch, matmul.M, matmul.N, matmul.K)
        stores = matmul.stores_of(batch, row, column)
        settings = matmul.arithmetic, matmul.depth_run, matmul.left_loads, matmul.has_plain_weights, matmul.is_gated
        following = rows.description if rows else None
        form = _Form(batch, row, column, k, settings, matmul.left(batch, row, k), stores, following)
        if matmul.unnormed:
            element, norm = matmul.unnormed
            form.add(element(row, k), norm.gain(k), norm.epsilon)
        layouts = self._layouts.setdefault(form.key, {})
        described = len(layouts)

        def describe_right(first: int) -> None:
            for layout in list(layouts)[first:]:
                form.add(matmul.right(batch, column, k, layout))

        def right(batch: Index, column: Index, k: Index, layout: WeightLayout) -> Expr:
            layouts[layout] = None
            return matmul.right(batch, column, k, layout)

        describe_right(0)
        if form.key not in self._made:
            kernels, covered = kernels_with_reduction(replace(matmul, right=right), rows, self._profile)
            describe_right(described)
            self._made[form.key] = kernels, form.buffers, covered
        return self._recalled(form)
