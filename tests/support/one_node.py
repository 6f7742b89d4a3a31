"""Models of a single node, written like a call."""

from dataclasses import dataclass

import numpy as np
import onnx

from support.helpers import assert_matches_cpu, build_model


@dataclass
class Weight:
    """An input that is stored in the model."""

    array: np.ndarray


def node_model(operator, *inputs, outputs=1, version=21, dynamic=False, **attributes):
    """The model and its feeds. None omits an input; `outputs` is a count, or says for each whether it is wanted."""
    domain, _, op_type = operator.rpartition(".")
    given = {f"in{number}": value for number, value in enumerate(inputs) if value is not None}
    weights = {name: value.array for name, value in given.items() if isinstance(value, Weight)}
    feeds = {name: np.asarray(value) for name, value in given.items() if name not in weights}
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    node = onnx.helper.make_node(
        op_type,
        ["" if value is None else f"in{number}" for number, value in enumerate(inputs)],
        [f"out{number}" if is_wanted else "" for number, is_wanted in enumerate(wanted)],
        domain=domain,
        **attributes,
    )
    declared = {name: (array.dtype, [None] * array.ndim) if dynamic else array for name, array in feeds.items()}
    return build_model([node], declared, weights=weights, opset=version), feeds


def assert_node_matches_cpu(operator, *inputs, rtol=1e-4, atol=1e-5, **arguments):
    return assert_matches_cpu(*node_model(operator, *inputs, **arguments), rtol=rtol, atol=atol)


def random_integers(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)
