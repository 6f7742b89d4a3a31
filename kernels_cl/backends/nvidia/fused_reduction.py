"""Row reductions that a small product does itself, to save a launch: the last group at some rows takes them."""

from onnxruntime_ep_opencl.kernels_cl.generic.reduction import Rows, terms_and_stores
from onnxruntime_ep_opencl.kernels_cl.ir import index as ix
from onnxruntime_ep_opencl.kernels_cl.ir.expr import walk
from onnxruntime_ep_opencl.kernels_cl.ir.index import Index
from onnxruntime_ep_opencl.kernels_cl.ir.offsets import recombined, unflatten
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Matmul

_MOST_ROWS = 512
_WIDEST_ROW = 1024


def has_few_rows(matmul: Matmul) -> Index:
    """1 for the sizes at which a kernel runs its fused reduction."""
    return ix.at_least(_MOST_ROWS, matmul.M)


def fusable_sizes(matmul: Matmul, rows: Rows) -> Index:
    """1 for the sizes at which `rows` can follow `matmul` block by block."""
    columns = matmul.N
    if rows.interleaved or matmul.batch != 1 or not isinstance(columns, int) or columns > _WIDEST_ROW:
        return 0
    if matmul.is_gated or (ix.product(rows.outer), ix.product(rows.inner)) != (matmul.M, columns):
        return 0
    row, column = ix.Var(matmul.M), ix.Var(columns)
    written = {store.buffer: store.offset for store in matmul.stores_of(0, row, column)}
    position = (*unflatten(row, rows.outer), *unflatten(column, rows.inner))
    terms, element_stores, row_stores, _ = terms_and_stores(rows, position)
    values = [*terms, *(store.value for store in element_stores + row_stores)]
    loads = [node for node in walk(*values) if node.op == "load" and node.attr in written]
    if any(recombined(node.args[0]) != recombined(written[node.attr]) for node in loads):
        return 0
    return has_few_rows(matmul)
