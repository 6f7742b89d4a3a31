import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import onnxruntime_ep_opencl as opencl
from support.helpers import assert_matches_cpu, device_session, random_array
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers

U8 = np.uint8


def product_model(depth, columns, bits=4, block_size=32, zeros=None, dtype=np.float32, bias=False):
    blocks = -(-depth // block_size)
    zero_points = {
        None: None,
        "packed": Weight(random_integers(U8, columns, -(-blocks * bits // 8))),
        "float": Weight(random_array(columns, blocks, dtype=dtype) + 7),
    }[zeros]
    return node_model(
        "com.microsoft.MatMulNBits",
        random_array(1, 1, depth, dtype=dtype),
        Weight(random_integers(U8, columns, blocks, block_size * bits // 8)),
        Weight(random_array(columns, blocks, dtype=dtype) / 2**bits / 8),
        zero_points,
        None,
        Weight(random_array(columns, dtype=dtype)) if bias else None,
        dynamic=True,
        K=depth,
        N=columns,
        bits=bits,
        block_size=block_size,
    )[0]


@pytest.mark.parametrize(
    "form",
    [
        {"depth": 576, "columns": 96, "bias": True},
        {"depth": 90, "columns": 21, "zeros": "packed"},
        {"depth": 2200, "columns": 20, "bits": 8, "block_size": 128, "zeros": "packed"},
        {"depth": 48, "columns": 3, "block_size": 16, "zeros": "float"},
        {"depth": 128, "columns": 32, "bits": 2, "block_size": 64},
    ],
    ids=str,
)
def test_products_of_one_row_and_of_many(form):
    calls = [{"in0": random_array(*rows, form["depth"])} for rows in ((2, 35), (1, 1), (1, 17), (3, 1))]
    counters = assert_matches_cpu(product_model(**form), calls)
    assert (counters.dispatches, counters.compilations) == (1, 0)


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_float16(profile, use_profile):
    use_profile(profile)
    feeds = {"in0": random_array(1, 2, 96, dtype=np.float16)}
    assert_matches_cpu(product_model(96, 24, dtype=np.float16, zeros="packed"), feeds, rtol=4e-3, atol=4e-3)


def test_one_packed_copy_of_the_weights_serves_every_length():
    model, before = product_model(1024, 1024, zeros="packed"), opencl.device_bytes()
    session = device_session(model)
    for rows in (18, 1):
        session.run(None, {"in0": random_array(1, rows, 1024)})
    assert opencl.device_bytes() - before - 2 * 18 * 1024 * 4 < 1.05 * model.ByteSize()


def test_an_input_of_the_wrong_width_is_an_error():
    with pytest.raises((Fail, InvalidArgument), match="K=64"):
        device_session(product_model(64, 16)).run(None, {"in0": random_array(1, 1, 65)})


@pytest.mark.parametrize(
    ("table", "zero_points", "bits"),
    [
        (random_integers(U8, 9, 48), None, 4),
        (random_integers(U8, 9, 48), random_integers(U8, 9, 2), 4),
        (random_integers(U8, 9, 96), random_integers(U8, 9, 3), 8),
        (random_integers(U8, 9, 96).astype(ml_dtypes.int4), None, 4),
        (random_integers(U8, 9, 96).astype(ml_dtypes.uint4), None, 4),
        (random_integers(U8, 9, 90).astype(ml_dtypes.uint4), random_integers(U8, 9, 3).astype(ml_dtypes.uint4), 4),
    ],
)
def test_gathering_rows(table, zero_points, bits):
    stored = Weight(table), np.int64([[8, 0], [-2, 3]]), Weight(random_array(9, 3))
    zeros = None if zero_points is None else Weight(zero_points)
    assert_node_matches_cpu("com.microsoft.GatherBlockQuantized", *stored, zeros, bits=bits, block_size=32)
