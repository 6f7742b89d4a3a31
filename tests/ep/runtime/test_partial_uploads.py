"""Only the rows of a large input that are read cross the bus."""

import numpy as np
import pytest

from onnxruntime_ep_opencl.device.transfers import Transfers
from support.helpers import assert_matches_cpu, device_session, parse_model, random_array
from support.operator_cases import ints

X = random_array(2, 4096, 256)
NUMBERS = {"one": ints(1), "last": np.array(-1), "some": ints(7, 4000), "start": ints(-9), "end": ints(-2)}


@pytest.fixture
def uploaded(monkeypatch, copied):
    """The bytes of each upload of floats."""
    sizes, upload = [], Transfers.upload

    def counted(self, array, *arguments):
        sizes.append(array.nbytes * (array.dtype.kind == "f"))
        upload(self, array, *arguments)

    monkeypatch.setattr(Transfers, "upload", counted)
    return sizes


def reading(nodes):
    weights = {name: value for name, value in NUMBERS.items() if name in nodes}
    return parse_model(f"g (float[N,L,256] x, int64[K] places) => (y) {{ {nodes} }}", weights)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather<axis=1>(x, places)",
        "y = Gather<axis=1>(x, last)",
        "y = Slice(x, start, end, one)",
        "a = Gather<axis=1>(x, some)  b = Slice(x, start, end, one)  y = Concat<axis=1>(a, b)",
    ],
)
def test_few_rows(nodes, uploaded):
    runs = [{"x": X * n, "places": ints(n, -n, 2000)} for n in (1, 2)]
    assert_matches_cpu(reading(nodes), runs)
    assert 0 < sum(uploaded) < X.nbytes // 16


def test_many_rows_or_another_reader_take_all(uploaded):
    assert_matches_cpu(reading("y = Gather<axis=1>(x, places)"), {"x": X, "places": np.arange(0, 4096, 50)})
    mixed = reading("a = Gather<axis=1>(x, places)  b = ReduceMax(x)  y = Add(a, b)")
    assert_matches_cpu(mixed, {"x": X, "places": ints(5)})
    assert max(uploaded) == X.nbytes


def test_an_index_out_of_range_is_still_an_error():
    with pytest.raises(Exception, match=r"Gather node .* out of range"):
        device_session(reading("y = Gather<axis=1>(x, places)")).run(None, {"x": X, "places": ints(1, 4096)})
