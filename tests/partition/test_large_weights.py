"""Weights that are tied to an embedding, or larger than the device's largest allocation."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import onnxruntime_ep_opencl as opencl
from scripts.benchmark.decoder import Decoder, build
from support.helpers import assert_matches_cpu, cpu_session, device_session, parse_model, random_array, relative_error
from support.marks import RELEASE

WORDS, WIDTH = 5000, 256
IDS = [{"ids": np.array(ids)} for ids in ([WORDS - 1], [0, 1700, -1, 2559, 2560, 4000, 9])]
HEADS = {
    "transposed": "e = Gather(table, ids)  y = MatMul(e, matrix)",
    "shared": "e = Gather(table, ids)  n = LpNormalization(e)  t = Tanh(n)  y = Gemm<transB=1>(t, table)",
    "blocks": f"""shape = Constant<value_ints=[{WORDS}, -1]>()  rows = Reshape(packed, shape)
        e = com.microsoft.GatherBlockQuantized<block_size=32>(rows, ids, scales)
        y = com.microsoft.MatMulNBits<K={WIDTH}, N={WORDS}, bits=4, block_size=32>(e, packed, scales)""",
}
slow = pytest.mark.slow


def language_model(head, dtype, table=None):
    """The model, and the bytes of one copy of its weights."""
    weights = {"matrix": random_array(WIDTH, WORDS, dtype=dtype) / 16}
    weights["table"] = weights["matrix"].T if table is None else table(weights["matrix"].T.copy())
    nbytes = weights["table"].nbytes
    if head == "blocks":
        packed = np.random.default_rng(0).integers(256, size=(WORDS, WIDTH // 32, 16), dtype=np.uint8)
        weights = {"packed": packed, "scales": random_array(WORDS, WIDTH // 32, dtype=dtype) / 16}
        nbytes = sum(array.nbytes for array in weights.values())
    name = "float16" if dtype == np.float16 else "float"
    weights = {key: array for key, array in weights.items() if key in HEADS[head]}
    return parse_model(f"g (int64[N] ids) => ({name}[N,{WORDS}] y) {{ {HEADS[head]} }}", weights), nbytes


def device_bytes_of(model):
    """After checking the results."""
    gc.collect()
    before, session, reference = opencl.device_bytes(), device_session(model), cpu_session(model)
    for feeds in IDS:
        (result,), (expected,) = session.run(None, feeds), reference.run(None, feeds)
        assert relative_error(result, expected) < (2e-3 if expected.dtype == np.float16 else 1e-5)
    return opencl.device_bytes() - before - 3 * result.size * 4


@pytest.fixture
def limit_allocations(device, monkeypatch, use_profile, pool):
    def limit(profile, nbytes):
        monkeypatch.setattr(device, "info", replace(device.info, max_allocation_bytes=nbytes))
        use_profile(profile)

    return limit


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize(
    ("head", "dtype", "profile"),
    [
        ("blocks", np.float32, None),
        pytest.param("shared", np.float32, "gpu", marks=slow),
        pytest.param("blocks", np.float16, "gpu", marks=slow),
        pytest.param("blocks", np.float16, "tensor", marks=RELEASE),
    ],
)
def test_a_tied_embedding_is_stored_once_whole_or_split(head, dtype, profile, limited, limit_allocations):
    model, nbytes = language_model(head, dtype)
    limit_allocations(profile, nbytes // 2 if limited else 1 << 30)
    assert device_bytes_of(model) < 1.2 * nbytes


@pytest.mark.parametrize(
    ("dtype", "profile", "words", "limited"),
    [
        (np.float16, None, WORDS, False),
        (np.float16, None, WORDS, True),
        pytest.param(np.float16, "tensor", WORDS, True, marks=RELEASE),
        pytest.param(np.float16, "tensor", 20_000, False, marks=RELEASE),
        pytest.param(np.float32, "tensor", 20_000, False, marks=RELEASE),
    ],
)
def test_a_table_takes_memory_only_if_it_differs(dtype, profile, words, limited, limit_allocations, monkeypatch):
    """The matmul's own bytes are not judged: tensor cores keep some weights in two forms."""

    def changed(table):
        table[-1, -1] += 1
        return table

    monkeypatch.setitem(globals(), "WORDS", words)
    (tied, nbytes), (untied, _) = language_model("transposed", dtype), language_model("transposed", dtype, changed)
    limit_allocations(profile, nbytes // 2 if limited else 1 << 30)
    assert device_bytes_of(tied) + 0.8 * nbytes < device_bytes_of(untied)


@pytest.mark.parametrize(
    ("text", "shape", "input_shape"),
    [
        ("y = MatMul(x, w)", (3000, 96), (5, 3000)),
        ("y = Conv(x, w)", (512, 64, 3, 3), (1, 64, 5, 5)),
        ("p = Mul(x, w)  y = ReduceMax(p)", (7, 40_000), (7, 1)),
        ("a = MatMul(x, w)  v = Neg(w)  b = MatMul(x, v)  y = Mul(a, b)", (256, 256), (5, 256)),
    ],
)
def test_any_operator_reads_a_split_weight(text, shape, input_shape, limit_allocations):
    limit_allocations(None, 500_000)
    signature = f"g (float{list(input_shape)} x) => (y)"
    model = parse_model(f"{signature} {{ {text} }}", {"w": random_array(*shape) / 32})
    assert_matches_cpu(model, {"x": random_array(*input_shape)}, atol=1e-4)


@slow
@pytest.mark.parametrize(("int4", "profile"), [pytest.param(True, "tensor", marks=RELEASE), (False, None)])
def test_split_experts(int4, profile, limit_allocations):
    model = build(Decoder(1, 4, 2, 32, 256, 64, int4=int4, half=True, experts=64, chosen=2))
    limit_allocations(profile, 550_000 if int4 else 1_500_000)
    session, reference = device_session(model), cpu_session(model)
    for tokens in (1, 3):
        feeds = {past.name: np.zeros((1, 2, 0, 32), np.float16) for past in session.get_inputs()[2:]}
        feeds |= {"input_ids": np.arange(tokens)[None], "attention_mask": np.ones((1, tokens), np.int64)}
        assert relative_error(session.run(None, feeds)[0], reference.run(None, feeds)[0]) < 5e-3
