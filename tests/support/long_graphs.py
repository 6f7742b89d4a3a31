"""Graphs of any length whose expressions would grow without bound if everything were inlined.

Each function takes a count, and gives a model and its feeds.
"""

import numpy as np
from onnx.helper import make_node

from support.helpers import build_model, parse_model, random_array
from support.operator_cases import ints

LONG_GRAPHS = {}


def long_graph(count):
    """`count` is enough to show whether the growth is bounded."""

    def register(make):
        LONG_GRAPHS[make.__name__] = make, count
        return make

    return register


def repeated(step, count, inputs, before="v0 = Identity(x)", after="y = Identity(LAST)", **weights):
    """`step` computes `v#` from `v@`; # stands for the number of the step."""
    steps = "\n".join(step.replace("@", str(n)).replace("#", str(n + 1)) for n in range(count))
    model = parse_model(f"g ({inputs}) => (y) {{ {before} {steps} {after.replace('LAST', f'v{count}')} }}", weights)
    model.graph.output[0].type.tensor_type.elem_type = 1
    return model


def _floats(**numbers):
    return {name: np.float32(number) for name, number in numbers.items()}


@long_graph(16)
def reflect_pads(count):
    step = 'p# = Pad<mode="reflect">(v@, pads)  v# = Slice(p#, start, end)'
    model = repeated(step, count, "float[N] x", pads=ints(2, 1), start=ints(1), end=ints(-2))
    return model, {"x": random_array(11)}


@long_graph(16)
def wrapped_pads_of_images(count):
    step = 'p# = Pad<mode="wrap">(v@, pads)  v# = Slice(p#, start, end)'
    model = repeated(step, count, "float[H,W] x", pads=ints(2, 0, 1, 3), start=ints(1, 1), end=ints(-2, -2))
    return model, {"x": random_array(7, 9)}


@long_graph(40)
def constant_pads(count):
    step = "p# = Pad(v@, pads)  s# = Slice(p#, start, end)  v# = Slice(s#, last, first, zero, last)"
    weights = {"pads": ints(1, 1), "start": ints(0), "end": ints(-1), "last": ints(-1), "first": ints(-9999)}
    return repeated(step, count, "float[N] x", zero=ints(0), **weights), {"x": random_array(11)}


def _shuffles(count, inputs, **arguments):
    step = "r# = Reshape(v@, split)  t# = Transpose<perm=[0,2,1]>(r#)  v# = Reshape(t#, whole)"
    return repeated(step, count, inputs, split=ints(0, 3, -1), whole=ints(0, -1), **arguments)


@long_graph(32)
def shuffles(count):
    return _shuffles(count, "float[2,60] x"), {"x": random_array(2, 60)}


@long_graph(32)
def shuffles_of_unknown_size(count):
    return _shuffles(count, "float[N,C] x"), {"x": random_array(2, 60)}


@long_graph(32)
def shuffles_between_products(count):
    ends = {"before": "v0 = MatMul(x, w)", "after": "y = MatMul(LAST, w)"}
    return _shuffles(count, "float[N,60] x", w=random_array(60, 60) / 8, **ends), {"x": random_array(2, 60)}


@long_graph(16)
def shuffles_of_four_axes(count):
    step = """r# = Reshape(v@, split)  t# = Transpose<perm=[3,1,0,2]>(r#)  u# = Reshape(t#, whole)  v# = Neg(u#)"""
    model = repeated(step, count, "float[N,14] x", "v0 = Tanh(x)", split=ints(2, 3, -1, 7), whole=ints(-1, 14))
    return model, {"x": random_array(15, 14)}


@long_graph(24)
def newton_steps_on_an_input(count):
    step = "q# = Div(area, v@)  s# = Add(v@, q#)  v# = Mul(s#, half)"
    end = "side = Cast<to=7>(LAST)  y = Slice(x, zero, side)"
    model = repeated(step, count, "float[N] x, float[1] area", "v0 = Abs(area)", end, zero=ints(0), **_floats(half=0.5))
    return model, {"x": random_array(11), "area": np.float32([50])}


@long_graph(24)
def newton_steps_on_a_size(count):
    step = "q# = Div(area, v@)  s# = Add(v@, q#)  v# = Mul(s#, half)"
    start = "shape = Shape(x)  area = Cast<to=1>(shape)  v0 = Abs(area)"
    end = "side = Cast<to=7>(LAST)  cut = Slice(x, zero, side)  y = Mul(cut, LAST)"
    return repeated(step, count, "float[N] x", start, end, zero=ints(0), **_floats(half=0.5)), {"x": random_array(50)}


@long_graph(24)
def a_size_at_every_step(count):
    step = """q# = Div(area, v@)  s# = Add(v@, q#)  v# = Mul(s#, half)
              n# = Cast<to=7>(v#)  c# = Slice(x, zero, n#)  m# = ReduceMax(c#)  t# = Add(t@, m#)"""
    start, end = "v0 = Abs(area)  t0 = ReduceMin(x)", f"y = Neg(t{count})"
    model = repeated(step, count, "float[N] x, float[1] area", start, end, zero=ints(0), **_floats(half=0.5))
    return model, {"x": random_array(40), "area": np.float32([50])}


@long_graph(24)
def squares_of_a_sum_of_sizes(count):
    start = "rows = Shape<end=1>(x)  columns = Shape<start=1>(x)  v0 = Sub(rows, columns)"
    step = "s# = Mul(v@, v@)  v# = Sub(s#, v0)"
    end = "size = Add(LAST, rows)  y = Slice(x, zero, size)"
    return repeated(step, count, "float[N,M] x", start, end, zero=ints(0)), {"x": random_array(5, 4)}


@long_graph(200)
def slices(count):
    model = repeated("v# = Slice(v@, start, end)", count, "float[N] x", start=ints(1), end=ints(-1))
    return model, {"x": random_array(2 * count + 5)}


@long_graph(100)
def activations(count):
    step = "a# = Tanh(v@)  b# = Mul(a#, x)  v# = Sub(b#, v@)"
    end = "s = Softmax(LAST)  y = MatMul(s, w)"
    model = repeated(step, count, "float[3,16] x", "v0 = Abs(x)", end, w=random_array(16, 16) / 40)
    return model, {"x": random_array(3, 16) / 100}


@long_graph(150)
def integer_sums(count):
    model = repeated("v# = Add(v@, v0)", count, "int32[N,16] x", "v0 = Abs(x)", "y = Cast<to=1>(LAST)")
    return model, {"x": np.arange(32, dtype=np.int32).reshape(2, 16)}


@long_graph(60)
def gathers(count):
    model = repeated("v# = Gather(x, v@)", count, "int64[N] x", after="y = Cast<to=1>(LAST)")
    return model, {"x": np.random.default_rng(0).permutation(100)}


@long_graph(20)
def rolls_and_sums(count):
    step = """a# = Slice(v@, one, all)  b# = Slice(v@, zero, one)  c# = Concat<axis=0>(a#, b#)
              t# = Transpose(v@)  v# = Max(c#, t#)"""
    end = "s = Softmax(LAST)  y = MatMul(s, x)"
    model = repeated(step, count, "float[N,N] x", "v0 = MatMul(x, x)", end, zero=ints(0), one=ints(1), all=ints(2**40))
    return model, {"x": random_array(5, 5)}


@long_graph(20)
def padded_skips(count):
    step = "p# = Pad(v@, pads)  s# = Slice(p#, zero, size)  m# = Max(s#, v@)  v# = Neg(m#)"
    start = "v0 = MatMul(x, w)  size = Shape<end=1>(x)"
    model = repeated(step, count, "float[N,4] x, int64[4] pads", start, zero=ints(0), w=random_array(4, 4))
    return model, {"x": random_array(5, 4), "pads": ints(0, 0, 2, 0)}


@long_graph(12)
def rotations(count):
    step = "v# = com.microsoft.RotaryEmbedding(v@, ids, cosines, sines)"
    angles = random_array(9, 4)
    model = repeated(step, count, "float[1,2,L,8] x, int64[1,L] ids", cosines=np.cos(angles), sines=np.sin(angles))
    return model, {"x": random_array(1, 2, 3, 8), "ids": ints([0, 4, 8])}


@long_graph(32)
def joined_inputs(count):
    feeds = {f"x{n}": random_array(2, 1 + n % 3, 3, seed=n) for n in range(count)}
    inputs = dict.fromkeys(feeds, (np.float32, [None] * 3))
    return build_model([make_node("Concat", list(feeds), ["y"], axis=1)], inputs), feeds


@long_graph(40)
def added_slices_of_inputs(count):
    feeds = {f"x{n}": random_array(3 + n % 2, 4 + n % 3, 5, seed=n) for n in range(count)}
    nodes = [make_node("Slice", [name, "start", "end"], [f"{name}_corner"]) for name in feeds]
    nodes.append(make_node("Sum", [node.output[0] for node in nodes], ["y"]))
    inputs = dict.fromkeys(feeds, (np.float32, [None] * 3))
    return build_model(nodes, inputs, weights={"start": ints(-2, -2, -2), "end": ints(99, 99, 99)}), feeds


@long_graph(50)
def split_outputs(count):
    feeds = {"x": random_array(3, 8 * count)}
    node = make_node("Split", ["x"], [f"y{n}" for n in range(count)], axis=1, num_outputs=count)
    return build_model([node], feeds), feeds


@long_graph(16)
def branches(count):
    step = """r# = Gather(x, i#)  m# = ReduceSum<keepdims=0>(r#)  c# = Greater(m#, zero)
        v# = If(c#) <then_branch = a () => (float[N,16] t#) { t# = Tanh(v@) },
                     else_branch = b () => (float[N,16] e#) { e# = Add(v@, x) }>"""
    rows = {f"i{n + 1}": np.array(n) for n in range(count)}
    return repeated(step, count, "float[N,16] x", **rows, **_floats(zero=0)), {"x": random_array(count, 16)}
