"""Models with random weights for the serving benchmark and the stress test. They need nothing but onnx."""

import itertools
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper


@dataclass(frozen=True)
class Model:
    data: bytes
    feeds: dict[str, np.ndarray]


class _Builder:
    def __init__(self) -> None:
        self.nodes, self.weights = [], []
        self.random, self._names = np.random.default_rng(0), (f"v{number}" for number in itertools.count())

    def weight(self, *shape: int, fan_in: int) -> str:
        array = self.random.standard_normal(shape, np.float32) / np.float32(fan_in**0.5)
        self.weights.append(numpy_helper.from_array(array, next(self._names)))
        return self.weights[-1].name

    def node(self, op_type: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [next(self._names)], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x: str, inputs: int, outputs: int, size: int = 1, stride: int = 1, group: int = 1) -> str:
        weight = self.weight(outputs, inputs // group, size, size, fan_in=inputs // group * size**2)
        bias = self.weight(outputs, fan_in=100)
        return self.node("Conv", x, weight, bias, strides=[stride] * 2, pads=[size // 2] * 4, group=group)

    def finish(self, y: str, *shape: int, dynamic: bool = False) -> Model:
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["N", *shape[1:]] if dynamic else shape)
        graph = helper.make_graph(
            self.nodes, "model", [x], [helper.make_tensor_value_info(y, TensorProto.FLOAT, None)], self.weights
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
        return Model(model.SerializeToString(), {"x": self.random.standard_normal(shape, np.float32)})


def resnet50(batch: int = 1) -> Model:
    net, channels = _Builder(), 64
    x = net.node("Relu", net.conv("x", 3, channels, 7, 2))
    x = net.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            y = net.node("Relu", net.conv(x, channels, width))
            y = net.conv(net.node("Relu", net.conv(y, width, width, 3, stride)), width, 4 * width)
            x = net.node("Relu", net.node("Add", y, x if block else net.conv(x, channels, 4 * width, 1, stride)))
            channels = 4 * width
    x = net.node("Flatten", net.node("GlobalAveragePool", x))
    return net.finish(net.node("MatMul", x, net.weight(channels, 1000, fan_in=channels)), batch, 3, 224, 224)


def detector(side: int = 640, channels: int = 16, dynamic: bool = False) -> Model:
    """A camera's frame in, a map of scores out, and forty small launches between."""
    net = _Builder()
    x = net.node("Relu", net.conv("x", 3, channels, 3, 2))
    for _ in range(4):
        x = net.node("Relu", net.conv(x, channels, 2 * channels, 3, 2))
        channels *= 2
        for _ in range(4):
            y = net.node("Relu", net.conv(x, channels, channels, 3, group=channels))
            x = net.node("Add", x, net.conv(y, channels, channels))
    return net.finish(net.node("Sigmoid", net.conv(x, channels, 85)), 1, 3, side, side, dynamic=dynamic)


def products(rows: int, width: int, layers: int) -> Model:
    """A chain of equal layers, for any number of rows."""
    net, x = _Builder(), "x"
    weight = net.weight(width, width, fan_in=width)
    for _ in range(layers):
        x = net.node("Softsign", net.node("MatMul", x, weight))
        x = net.node("Add", x, "x")
    return net.finish(x, rows, width, dynamic=True)
