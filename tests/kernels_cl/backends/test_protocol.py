"""The seam between the back ends and the rest."""

import os
import re
import shutil
from pathlib import Path

from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.mma import MmaTile
from onnxruntime_ep_opencl.kernels_cl.backends.nvidia.wgmma import WgmmaTile
from onnxruntime_ep_opencl.kernels_cl.backends.portable.matmul import PortableTile
from onnxruntime_ep_opencl.kernels_cl.specs.matmul import Problem
from onnxruntime_ep_opencl.plugin import _shim
from support.helpers import run_python

ROOT = Path(__file__).parents[3]
VENDORS = re.compile(
    r"nvidia|\bcuda|hopper|\bptx|inline_ptx|wgmma|\bamd\b|radeon|\bintel(\b|_)|\bmali\b|adreno|qualcomm"
    r"|compute_capability|\.backend\s*(==|!=|in\b)|profile\.name\s*(==|!=|in\b)",
    re.IGNORECASE,
)


def test_a_new_back_end_is_one_folder_and_one_row(tmp_path):
    package = shutil.copytree(ROOT / "ep", tmp_path / "onnxruntime_ep_opencl")
    shutil.copy(_shim.__file__, package / "plugin")  # only an editable install builds it in the checkout
    for name in ("kernels_cl", "partition"):
        shutil.copytree(ROOT / name, package / name)
    shutil.copytree(Path(__file__).with_name("toy"), package / "kernels_cl/backends/toy")
    table = package / "kernels_cl/target/profiles.py"
    table.write_text(table.read_text().replace('"gpu":', '"toy": {"backend": "toy"}, "gpu":'))
    script = """
        from onnxruntime_ep_opencl.common import observers
        from support.helpers import assert_matches_cpu, parse_model, random_array

        observers.on_run.append(lambda executor, inputs: print(*(launch.name for launch in executor.profile(inputs))))
        model = parse_model(
            '''g (float[N,3,6,6] x) => (float[N,8,16] y) {
                c = Conv(x, w)  r = Relu(c)  q = Reshape(r, shape)  k = Transpose<perm=[0,2,1]>(q)
                s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }''',
            {"w": random_array(8, 3, 3, 3) / 8, "shape": [0, 8, 16]},
        )
        assert_matches_cpu(model, [{"x": random_array(batch, 3, 6, 6)} for batch in (1, 3)])
    """
    path = os.pathsep.join([str(tmp_path), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    launched = run_python(script, ORT_OPENCL_PROFILE="toy", PYTHONPATH=path).stdout
    assert set(launched.split()) == {"toy_matmul", "attention_row"}


def test_only_back_ends_and_targets_name_a_vendor():
    sources = [path for top in ("ep", "partition", "kernels_cl") for path in (ROOT / top).rglob("*")]
    shared = [path for path in sources if path.suffix in (".py", ".cl") and not {"backends", "target"} & {*path.parts}]
    assert len(shared) > 100
    assert [f"{path}: {found[0]}" for path in shared if (found := VENDORS.search(path.read_text()))] == []


def test_tuning_keys_are_those_of_their_version():
    """If this fails, raise the version in tuning_db.py."""
    assert Problem(1, 2, 3, 4, "fp32").key == (
        '{"K": 4, "M": 2, "N": 3, "arithmetic": "fp32", "batch": 1, "has_plain_weights": false, '
        '"has_residual": false, "left_bytes": 4, "left_is_dense": false, "left_loads": 1}'
    )
    assert PortableTile(64, 32, 16, 2, 8, 4, puts=range(1, 3)).key == (
        'portable {"K": 16, "M": 64, "N": 32, "halves": false, "item_columns": 4, '
        '"item_rows": 8, "puts": [1, 2], "sliced_k": 1, "split_k": 2}'
    )
    assert MmaTile(16, 32, 16, 1, 2, 16, 32, 4).key == (
        'mma {"K": 16, "M": 16, "N": 32, "occupancy": 2, "sliced_k": 4, "split_k": 1, "warp_columns": 32, '
        '"warp_rows": 16}'
    )
    assert WgmmaTile(64, 32, 32, 1, 3, True).key == (
        'wgmma {"K": 32, "M": 64, "N": 32, "copies_weights": true, "has_producers": false, "occupancy": 3, '
        '"split_k": 1}'
    )
