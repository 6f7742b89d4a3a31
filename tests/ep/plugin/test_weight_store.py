import numpy as np

from onnxruntime_ep_opencl.plugin import weight_store
from support.helpers import assert_matches_cpu, parse_model, random_array


def test_weights_that_are_spread_over_several_files_keep_their_places(monkeypatch):
    monkeypatch.setattr(weight_store, "_SMALLEST_FILE_BYTES", 1)
    monkeypatch.setattr(weight_store, "_SMALLEST_SHARE_BYTES", 1)
    monkeypatch.setattr(weight_store, "_MOST_FILES", 3)
    sizes = (0, 700, 3, 0, 300, 301, 1)
    blocks = [np.full(size, number, np.uint8) for number, size in enumerate(sizes)]
    copies = weight_store._store(blocks)
    assert [copy.tolist() for copy in copies] == [block.tolist() for block in blocks]
    assert 1 < len({id(copy.base) for copy in copies}) <= 3
    model = parse_model(
        "g (float[N,8] x) => (float[N,8] y) { a = MatMul(x, v)  b = Tanh(a)  c = MatMul(b, w)  y = Tanh(c) }",
        {"v": random_array(8, 8), "w": random_array(8, 8, seed=1)},
    )
    assert_matches_cpu(model, {"x": random_array(3, 8)})
