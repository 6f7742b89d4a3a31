"""Random small graphs. Each node is tried on the CPU provider as it is added, for several input sizes at once."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime as ort

from support.helpers import build_model

_EXTENTS = [1, 1, 2, 3, 4, 4, 5, 7, 8, 12, 16, 17, 32, 33]
_MOST_ELEMENTS, _OPSET = 20_000, 22
_LONG = np.iinfo(np.int64)


@dataclass
class Value:
    name: str
    arrays: list
    """One for each run."""
    exact: bool
    """No rounding went into it, so every correct provider has the same bits."""

    @property
    def shape(self):
        return self.arrays[0].shape

    @property
    def rank(self):
        return len(self.shape)

    @property
    def kind(self):
        return self.arrays[0].dtype.kind

    @property
    def is_tame(self):
        return all((np.abs(array.astype(np.float64)) < 500).all() for array in self.arrays)


def plain_cpu_session(model):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


class Misfit(Exception):
    """The step does not apply to the value that was picked for it."""


def need(condition):
    if not condition:
        raise Misfit


class RandomGraph:
    def __init__(self, seed, kind="mixed"):
        self.random, self.kind = np.random.default_rng(seed), kind
        choices, steps, dtypes = KINDS[kind]
        self.nodes, self.values, self.inputs, self.weights = [], [], {}, {}
        self.runs = self.pick([1, 3])
        self.feeds = [{} for _ in range(self.runs)]
        shape = [self.pick(_EXTENTS) for _ in range(self.pick([1, 2, 3, 3, 4, 4]))]
        while np.prod(shape) > _MOST_ELEMENTS / 8:
            shape[np.argmax(shape)] //= 2
        changing = self.random.random(len(shape)) < 0.5
        others = [
            [self.pick([0, *_EXTENTS[:9]]) if c else n for n, c in zip(shape, changing, strict=True)] for _ in range(2)
        ]
        self.values.append(self.input([shape, *others][: self.runs], self.pick(dtypes)))
        for _ in range(steps * 20):
            try:
                value = self.pick(self.values[-2:] if self.random.random() < 0.8 else self.values)
                self.values.append(self.pick(choices)(self, self.values[-1] if kind == "views" else value))
            except Misfit:
                continue
            if len(self.values) > steps:
                break

    def feed_the_constants(self):
        """Every constant operand becomes a run-time input."""
        self.inputs |= self.weights
        self.feeds, self.weights = [feeds | self.weights for feeds in self.feeds], {}

    def model(self):
        """Its outputs are what no node reads, and one value from the middle."""
        made = [value.name for value in self.values[1:]]
        read = {name for node in self.nodes for name in node.input}
        outputs = dict.fromkeys([*(name for name in made if name not in read), self.pick(made)])
        return build_model(self.nodes, self.inputs, list(outputs), self.weights, _OPSET)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def number(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def axis(self, x):
        need(x.rank > 0)
        return self.number(-x.rank, x.rank - 1)

    def data(self, shape, dtype, wild=False):
        array = np.asarray(self.random.integers(-4, 4, shape, endpoint=True)).astype(dtype)
        if self.kind == "contrasts" and array.dtype.kind == "f":
            array = np.asarray(array * 10 ** self.random.uniform(-6, 9, shape), dtype)
        if self.kind == "integers" and array.dtype.kind in "iu":
            limits, root = np.iinfo(dtype), int(np.iinfo(dtype).max ** 0.5)
            extremes = np.array([limits.min, limits.min + 1, limits.max, limits.max // 2 + 1, root, root + 1], dtype)
            return np.where(self.random.random(shape) < 0.3, self.random.choice(extremes, shape), array)
        if wild and array.dtype.kind != "b":
            limits = np.iinfo(dtype) if array.dtype.kind in "iu" else None
            extremes = [limits.min, limits.max, limits.max // 2 + 3] if limits else [np.nan, np.inf, -np.inf, -0.0]
            rare = self.random.random(shape) < 0.05
            array = np.where(rare, self.random.choice(np.array(extremes, dtype), shape), array)
        return array

    def input(self, shapes, dtype):
        name, wild = f"input{len(self.inputs)}", self.random.random() < 0.2
        declared = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
        self.inputs[name] = (dtype, declared)
        for feeds, shape in zip(self.feeds, shapes, strict=True):
            feeds[name] = self.data(shape, dtype, wild)
        return Value(name, [feeds[name] for feeds in self.feeds], True)

    def weight(self, array, dtype=None):
        name = f"weight{len(self.weights)}"
        self.weights[name] = np.asarray(array, dtype)
        return Value(name, [self.weights[name]] * self.runs, True)

    def fed(self, array):
        name = f"input{len(self.inputs)}"
        self.inputs[name] = array
        for feeds in self.feeds:
            feeds[name] = array
        return Value(name, [array] * self.runs, True)

    def integers(self, *numbers):
        return self.weight(numbers, np.int64)

    def partner(self, x):
        """An earlier value of the same type, or a new one that broadcasts against `x`."""
        if self.random.random() < 0.6:
            return self.pick([value for value in self.values if value.arrays[0].dtype == x.arrays[0].dtype] or [x])
        kept, first = self.random.random(x.rank) < 0.6, self.number(0, x.rank)
        shapes = [[int(n) for n in np.where(kept, array.shape, 1)[first:]] for array in x.arrays]
        dtype = x.arrays[0].dtype
        return self.input(shapes, dtype) if self.random.random() < 0.5 else self.weight(self.data(shapes[0], dtype))

    def add(self, op_type, *inputs, exact=True, outputs=1, **attributes):
        names = [f"{op_type}{len(self.nodes)}_{number}" for number in range(outputs)]
        node = onnx.helper.make_node(op_type, [x.name if x else "" for x in inputs], names, names[0], **attributes)
        given = {x.name: x for x in inputs if x}
        declared = {name: (x.arrays[0].dtype, [None] * x.rank) for name, x in given.items()}
        try:
            session = plain_cpu_session(build_model([node], declared, opset=_OPSET))
            results = [
                session.run(None, {name: x.arrays[run] for name, x in given.items()}) for run in range(self.runs)
            ]
        except Exception as error:
            raise Misfit from error
        kept = self.number(0, outputs - 1)
        arrays = [result[kept] for result in results]
        need(all(array.size <= _MOST_ELEMENTS and array.ndim == arrays[0].ndim <= 5 for array in arrays))
        self.nodes.append(node)
        return Value(names[kept], arrays, exact and all(x.exact for x in given.values()))


def is_filled(*values):
    """The CPU provider leaves some results of empty inputs unwritten."""
    return all(array.size for value in values for array in value.arrays)


def arithmetic(graph, x):
    y, op_type = graph.partner(x), graph.pick(["Add", "Sub", "Mul", "Max", "Min"])
    need(x.kind in "iu" or op_type != "Mul" or (x.is_tame and y.is_tame) or graph.values[0] is x)
    return graph.add(op_type, *([x, y] if graph.number(0, 1) else [y, x]))


def unary(graph, x):
    return graph.add(graph.pick(["Neg", "Abs", "Relu", "Identity"]), x)


def smooth(graph, x):
    need(x.is_tame and is_filled(x))
    op_type = graph.pick(["Tanh", "Sigmoid", "Erf", "Softmax", "LogSoftmax"])
    return graph.add(op_type, x, exact=False, **({"axis": graph.axis(x)} if "max" in op_type else {}))


def select(graph, x):
    y = graph.partner(x)
    need(x.exact and y.exact)
    return graph.add("Where", graph.add(graph.pick(["Less", "Equal", "GreaterOrEqual"]), x, y), x, graph.partner(x))


def convert(graph, x):
    need(x.exact and (x.is_tame or x.kind == "i"))
    targets = [np.int32, np.int64] + [np.float32] * 3 * x.is_tame
    return graph.add("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(graph.pick(targets))))


def shared_view(graph, x):
    """A dear map that is read first in part, and then by an operator that wants it stored."""
    need(x.rank > 0 and x.exact and x.is_tame and is_filled(x))
    axis = graph.axis(x)
    dear = graph.add("Concat", x, graph.add("Mod", x, graph.weight(3, x.arrays[0].dtype), fmod=1), x, axis=axis)
    row = graph.add("Gather", dear, graph.integers(-1), axis=axis)
    total = graph.add("ReduceSum", row, graph.integers(graph.axis(x)))
    return graph.add("Add", graph.add("CumSum", dear, graph.weight(axis, np.int64)), total)


def transpose(graph, x):
    need(x.rank > 1)
    return graph.add("Transpose", x, perm=graph.random.permutation(x.rank).tolist())


def reshape(graph, x):
    need(x.rank > 0 and any(array.size for array in x.arrays))  # ONNX's shape inference refuses what is always empty
    tail = [graph.pick([1, 2, 3, 4, 8, *x.shape]) for _ in range(graph.number(0, 2))]
    tail.insert(graph.number(0, len(tail)), -1)
    return graph.add("Reshape", x, graph.integers(*[0] * graph.number(0, x.rank - 1), *tail))


def reshape_by_shape(graph, x):
    need(x.rank > 1 and is_filled(x))
    order = graph.integers(*graph.random.permutation(x.rank))
    return graph.add("Reshape", x, graph.add("Gather", graph.add("Shape", x), order))


def expand(graph, x):
    grown = graph.add("Unsqueeze", x, graph.integers(graph.number(0, x.rank)))
    return graph.add("Expand", grown, graph.integers(*(graph.number(1, 4) if n == 1 else 1 for n in grown.shape)))


def cut(graph, x):
    axis, step = graph.axis(x), graph.pick([1, 1, 1, 2, 3, -1, -2])
    ends = [graph.pick([0, 1, 2, 4, _LONG.min, -7]), graph.pick([-1, -2, 5, 16, _LONG.max - 1, _LONG.max])]
    start, end = map(graph.integers, ends if step > 0 else ends[::-1])
    if step < 0 and graph.number(0, 3) == 0:  # as a constant, ONNX's shape inference would read it otherwise
        end = graph.fed(np.array([graph.pick([_LONG.max, 2**31 - 1])]))
    return graph.add("Slice", x, start, end, graph.integers(axis), graph.integers(step))


def split(graph, x):
    return graph.add("Split", x, outputs=2, axis=graph.axis(x), num_outputs=2)


def join(graph, x):
    parts = [x, *(graph.partner(x) for _ in range(graph.number(1, 2)))]
    axis = graph.axis(x) % x.rank
    for arrays in zip(*(part.arrays for part in parts), strict=True):  # the CPU provider does not check empty parts
        need(len({(array.ndim, array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}) == 1)
    return graph.add("Concat", *parts, axis=axis)


def pad(graph, x):
    need(x.rank > 0 and is_filled(x))
    mode = graph.pick(["constant", "constant", "edge", "reflect", "wrap"])
    pads = [graph.pick([0, 0, 0, 1, 2, 4, -1 if mode == "constant" else 0]) for _ in range(2 * x.rank)]
    return graph.add("Pad", x, graph.integers(*pads), graph.weight(3, x.arrays[0].dtype), mode=mode)


def tile(graph, x):
    need(x.rank > 0)
    return graph.add("Tile", x, graph.integers(*(graph.pick([1, 1, 2, 3]) for _ in x.shape)))


def gather(graph, x):
    axis = graph.axis(x)
    extent = min(array.shape[axis] for array in x.arrays)
    need(extent > 0)
    places = graph.random.integers(-extent, extent, graph.pick([(), (1,), (4,), (2, 3)]))
    return graph.add("Gather", x, graph.weight(places), axis=axis)


def reduction(graph, x):
    need(x.is_tame and is_filled(x))
    op_type = graph.pick(["ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceL1"])
    axes = graph.integers(*{graph.axis(x) % x.rank for _ in range(graph.number(1, 2))})
    reduced = graph.add(
        op_type, x, axes, exact=op_type != "ReduceMean" or x.kind == "i", keepdims=graph.pick([0, 1, 1])
    )
    return graph.add("Sub", x, reduced) if reduced.rank == x.rank and graph.number(0, 1) else reduced


def ordering(graph, x):
    need(x.exact and x.is_tame and is_filled(x))
    if graph.number(0, 1):
        return graph.add("ArgMax", x, axis=graph.axis(x), select_last_index=graph.number(0, 1))
    return graph.add("TopK", x, graph.integers(graph.number(1, 3)), outputs=2, axis=graph.axis(x))


def running_sum(graph, x):
    need(x.is_tame)
    axis = graph.weight(graph.axis(x), np.int64)
    return graph.add("CumSum", x, axis, exclusive=graph.number(0, 1), reverse=graph.number(0, 1))


def keep_some(graph, x):
    need(x.exact and x.rank > 0)
    places = graph.add("NonZero", graph.add("Greater", x, graph.weight(0, x.arrays[0].dtype)))
    places = graph.add("Transpose", places)
    picked = graph.add("GatherND", x, places)
    return graph.add("ScatterND", x, places, graph.add("Neg", picked)) if graph.number(0, 1) else picked


def multiply(graph, x):
    need(x.rank > 1 and x.is_tame and is_filled(x))
    if graph.number(0, 1):
        return graph.add("MatMul", x, graph.weight(graph.data((x.shape[-1], graph.pick(_EXTENTS)), x.arrays[0].dtype)))
    y = graph.partner(x)
    need(y.rank > 1 and y.is_tame and is_filled(y))
    return graph.add("MatMul", x, graph.add("Transpose", y, perm=[*range(y.rank - 2), y.rank - 1, y.rank - 2]))


def window(graph, x):
    need(x.rank > 2 and x.kind == "f" and x.is_tame and is_filled(x))
    size, strides = ([graph.number(1, 3) for _ in x.shape[2:]] for _ in range(2))
    geometry = {"kernel_shape": size, "strides": strides, "pads": [graph.number(0, n - 1) for n in size * 2]}
    op_type = graph.pick(["Conv", "Conv", "ConvTranspose", "MaxPool", "AveragePool"])
    need(all(n >= k for array in x.arrays for n, k in zip(array.shape[2:], size, strict=True)))
    if "Pool" in op_type:
        return graph.add(op_type, x, exact=op_type == "MaxPool", ceil_mode=graph.number(0, 1), **geometry)
    group, outputs = graph.pick([1, 1, x.shape[1]]), graph.pick([1, 2, 4, 5, 16])
    geometry["dilations"] = [graph.pick([1, 1, 2, 3]) for _ in size]
    lead = (outputs * group, x.shape[1] // group) if op_type == "Conv" else (x.shape[1], outputs)
    return graph.add(op_type, x, graph.weight(graph.data((*lead, *size), np.float32)), group=group, **geometry)


def resize(graph, x):
    need(x.rank > 0 and is_filled(x))
    scales = graph.weight([graph.pick([1, 1, 2, 3, 0.5, 1.5]) for _ in x.shape], np.float32)
    need(any(scale != 1 for scale in scales.arrays[0]))
    return graph.add("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def divide(graph, x):
    y = graph.partner(x)
    need(x.kind in "iu" and not any(np.isin(array, [0, -1]).any() for array in y.arrays))  # the CPU would trap
    return graph.add("Div", x, y) if graph.number(0, 1) else graph.add("Mod", x, y, fmod=graph.number(0, 1))


def divide_by_one_number(graph, x):
    dtype = x.arrays[0].dtype
    y = graph.weight(graph.pick([3, 7, np.iinfo(dtype).max, np.iinfo(dtype).min or 2]), dtype)
    return graph.add(graph.pick(["Div", "Mod"]), x, y)


def bits(graph, x):
    op_type = graph.pick(["BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift", "Sign"])
    if op_type == "BitShift":
        amount = graph.weight(graph.number(0, 8 * x.arrays[0].itemsize - 1), x.arrays[0].dtype)
        return graph.add(op_type, x, amount, direction=graph.pick(["LEFT", "RIGHT"]))
    return graph.add(op_type, x) if op_type == "Sign" else graph.add(op_type, x, graph.partner(x))


def change_width(graph, x):
    return graph.add("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(graph.pick(_INTEGERS))))


def overflow(graph, x):
    """In 32 bits, because the CPU provider takes these through float64, which rounds an int64."""
    need(is_filled(x))
    x = graph.add("Cast", x, to=onnx.TensorProto.INT32)
    op_type = graph.pick(["ReduceSum", "ReduceMean", "ReduceL1", "ReduceSumSquare", "ReduceProd", "Pow", "CumSum"])
    if op_type == "Pow":
        exponent = graph.pick([-1, 0, 0.5, 1.5, 4, 5, 31])  # whether 2 and 3 wrap depends on the CPU's loops
        return graph.add(op_type, x, graph.weight(exponent, graph.pick([np.int64, np.float32])))
    axis = graph.axis(x)
    return graph.add(op_type, x, graph.weight(axis, np.int64) if op_type == "CumSum" else graph.integers(axis))


def scale(graph, x):
    y = graph.partner(x)
    need(x.exact and y.exact)
    result = graph.add(graph.pick(["Mul", "Div", "Max", "Min"]), x, y)
    sizes = np.abs(np.concatenate([array.ravel() for array in result.arrays]))
    need(not ((sizes > 0) & (sizes < 1e-30)).any())  # a GPU may flush what is subnormal
    return result


def elementary(graph, x):
    need(x.exact)
    op_type = graph.pick(["Sin", "Sin", "Cos", "Tan", "Atan", "Asinh", "Log", "Sqrt", "Tanh", "Erf", "Pow"])
    exponent = [graph.weight(graph.pick([-0.5, 0.5, 2, 1 / 3]), np.float32)] if op_type == "Pow" else []
    return graph.add(op_type, x, *exponent, exact=False)


_VIEWS = [transpose, transpose, reshape, reshape, reshape_by_shape, expand, cut, cut, split, pad, pad, tile, gather]
_INTEGERS = [np.int32, np.int32, np.int64, np.int64, np.int8, np.uint8, np.int16, np.uint32, np.uint64]
_STEPS = [arithmetic, arithmetic, arithmetic, unary, smooth, select, convert, transpose, transpose, reshape, reshape]
_STEPS += [reshape_by_shape, expand, cut, cut, split, join, join, pad, tile, gather, reduction, reduction, reduction]
_STEPS += [shared_view, ordering, running_sum, keep_some, multiply, multiply, window, window, resize]
_ON_INTEGERS = [arithmetic, unary, select, divide, divide_by_one_number, bits, change_width, overflow, overflow]
KINDS = {
    "mixed": (_STEPS, 14, [np.float32] * 4 + [np.int32, np.int64]),
    "views": (_VIEWS, 60, [np.float32, np.int64]),
    "integers": ([*_ON_INTEGERS, transpose, cut], 14, _INTEGERS),
    "contrasts": ([elementary] * 4 + [scale, scale, transpose, reshape, cut, tile], 10, [np.float32]),
}
"""The steps that each kind of graph draws, how many, and the types of its first input."""
