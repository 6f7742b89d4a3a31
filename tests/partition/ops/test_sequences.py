"""Recurrent layers, Fourier transforms and Einsum."""

import numpy as np

from support.helpers import assert_matches_cpu, device_session, random_array
from support.one_node import Weight, node_model
from support.operator_cases import case, comparing_with_cpu, ints

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer_inputs(operator, units, directions, steps=9, batch=3, lengths=None, stored=Weight):
    columns, state = GATES[operator] * units, random_array(directions, batch, units)
    inputs = [random_array(steps, batch, 5), stored(random_array(directions, columns, 5))]
    inputs += [
        stored(random_array(directions, columns, units) / units**0.5),
        stored(random_array(directions, 2 * columns)),
    ]
    inputs += [None if lengths is None else np.array(lengths, np.int32), state]
    return [*inputs, state[::-1] / 2, stored(random_array(directions, 3 * units))] if operator == "LSTM" else inputs


def layer(operator, units, direction="forward", lengths=None, stored=Weight, **arguments):
    inputs = layer_inputs(operator, units, 1 + (direction == "bidirectional"), lengths=lengths, stored=stored)
    return case(
        operator, *inputs, outputs=2 + (operator == "LSTM"), hidden_size=units, direction=direction, **arguments
    )


test_recurrent_layers = comparing_with_cpu(
    layer("LSTM", 32, "bidirectional", lengths=[9, 0, 4], quick=True),
    layer("GRU", 7, "reverse", lengths=[2, 9, 5], quick=True),
    layer("LSTM", 50, "reverse", stored=np.asarray, dynamic=True),
    layer("LSTM", 6, clip=0.5, input_forget=1),
    layer("LSTM", 1500, atol=1e-4),
    layer(
        "LSTM",
        4,
        "bidirectional",
        activations=["HardSigmoid", "Tanh", "Softsign", "Sigmoid", "Relu", "Tanh"],
        activation_alpha=[0.3],
        activation_beta=[0.4],
    ),
    layer("GRU", 64, "bidirectional", linear_before_reset=1),
    layer("GRU", 35, "bidirectional", clip=0.8),
    layer("RNN", 20, "bidirectional", lengths=[1, 9, 3], activations=["Relu", "Tanh"]),
    layer("RNN", 1),
)


def test_a_longer_sequence_takes_no_more_launches():
    model, feeds = node_model("GRU", *layer_inputs("GRU", 7, 1), hidden_size=7, dynamic=True)
    counters = assert_matches_cpu(model, [feeds, feeds | {"in0": random_array(300, 3, 5)}])
    assert counters.dispatches <= 3
    assert counters.compilations == 0


REAL, COMPLEX = random_array(2, 500, 1), random_array(2, 12, 7, 2)
HANN = np.hanning(21)[:20].astype(np.float32)
test_fourier_transforms = comparing_with_cpu(
    case("STFT", REAL, Weight(np.int64(5)), Weight(HANN), dynamic=True, atol=1e-4),
    case("STFT", REAL, np.int64(16), random_array(64), np.int64(64), atol=1e-4, quick=True),
    case("STFT", random_array(1, 90, 2), np.int64(7), None, np.int64(16), onesided=0, atol=1e-4),
    case("DFT", COMPLEX, None, np.int64(1), inverse=1, atol=1e-4),
    case("DFT", COMPLEX, np.int64(16), axis=2, version=17, dynamic=True, atol=1e-4),
    case("DFT", REAL, np.int64(100), onesided=1, atol=1e-3),
    case("DFT", random_array(1, 4096, 1), onesided=1, atol=1e-2),
    case("HannWindow", np.int64(9), periodic=0),
)


def test_silence_gives_no_bin_that_is_exactly_zero():
    """Vocoders divide the imaginary part by the real one."""
    levels = np.linspace(-0.9, -0.1, 50, dtype=np.float32)[:, None, None].repeat(20, axis=1)
    model, feeds = node_model("STFT", levels, Weight(np.int64(5)), Weight(HANN))
    (spectrum,) = device_session(model).run(None, feeds)
    assert np.abs(spectrum).max(axis=-1).all()


def einsum(equation, *shapes, dtype=np.float32, **arguments):
    operands = [(random_array(*shape, seed=n) * 2).astype(dtype) for n, shape in enumerate(shapes)]
    return case("Einsum", *operands, equation=equation, atol=1e-3, **arguments)


test_products = comparing_with_cpu(
    einsum("bqhd,bkhd->bhqk", (2, 5, 3, 8), (2, 7, 3, 8), dynamic=True, quick=True),
    einsum("ij,jk,kl->li", (3, 4), (4, 5), (5, 6)),
    einsum("...ij,...jk", (2, 1, 3, 4), (1, 5, 4, 2)),
    einsum("bii->b", (3, 4, 4)),
    einsum("i,j", (3,), (4,)),
    einsum("abc,cd->d", (2, 3, 4), (4, 5), dtype=np.int64),
    einsum("Ba,ac->cB", (2, 3), (3, 4), dtype=np.float64),
    case("MatMul", ints(2**40, 3).reshape(1, 2), ints(5, 7).reshape(2, 1)),
    case("Det", random_array(3, 5, 5)),
)
