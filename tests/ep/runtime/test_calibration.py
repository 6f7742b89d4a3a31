import math
from contextlib import nullcontext
from dataclasses import replace

import onnxruntime as ort
import pytest

import onnxruntime_ep_opencl as opencl
from onnxruntime_ep_opencl.common import observers
from onnxruntime_ep_opencl.common.disk_cache import DiskCache
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.kernels_cl.target.instructions import IntegerDot
from onnxruntime_ep_opencl.runtime import calibration
from onnxruntime_ep_opencl.runtime.executor import Executor
from onnxruntime_ep_opencl.runtime.throughput import Throughput, measure_throughput
from support.helpers import assert_matches_cpu, layer_model, parse_model, random_array


@pytest.fixture
def small_device(monkeypatch):
    monkeypatch.setattr(calibration, "measure_throughput", lambda *_: Throughput(1, 1e7))


def test_a_made_up_unit_count_is_replaced(device, use_profile):
    use_profile("gpu", info=replace(device.info, compute_units=99999))
    throughput = measure_throughput(device, Options.resolve())
    assert 1 <= throughput.units <= 2**14
    assert throughput.cycles_per_second > 0


@pytest.mark.parametrize(("code", "fault"), [("c + a * b", "came out wrong"), ("no_such_function(a)", "build")])
def test_an_instruction_that_does_not_work_is_not_used(use_profile, small_device, monkeypatch, tmp_path, code, fault):
    use_profile("mali", calibrates=True, integer_dot=IntegerDot(code), slowdowns=(("local", math.inf),))
    launched = []
    monkeypatch.setattr(observers, "on_run", [lambda executor, inputs: launched.extend(executor.profile(inputs))])
    weights = {"w": (random_array(64, 32) * 30).astype("int8")}
    model = parse_model("g (int8[64,64] x) => (int32[64,32] y) { y = MatMulInteger(x, w) }", weights)
    with pytest.warns(RuntimeWarning, match=f"(?i)'direct dot' are not used.*{fault}"):
        assert_matches_cpu(model, {"x": (random_array(64, 64) * 30).astype("int8")}, cache_dir=tmp_path)
    assert ['"multiplied_as": "float"' in launch.tuning[1] for launch in launched] == [True]


def test_the_times_choose_the_tiles_and_are_kept(device, use_profile, small_device, monkeypatch, tmp_path):
    use_profile("adreno", calibrates=True)
    options, profile = Options.resolve({"cache_dir": tmp_path}), Executor.profile

    def timed(executor, inputs):
        launches = profile(executor, inputs)
        return [replace(each, start_ns=0, end_ns=10**9 if "direct" in str(each.tuning) else 10**6) for each in launches]

    with monkeypatch.context() as patch:
        patch.setattr(Executor, "profile", timed)
        calibrated = calibration.calibrated_profile(device, options)
    assert calibrated.slowdown("direct") > 100 * calibrated.slowdown("local")

    with opencl.trace() as counters:
        assert calibration.calibrated_profile(device, options) == calibrated
    assert counters.dispatches == 0
    launched = []
    monkeypatch.setattr(observers, "on_run", [lambda executor, inputs: launched.extend(executor.profile(inputs))])
    assert_matches_cpu(layer_model(), {"x": random_array(4, 8)}, cache_dir=tmp_path)
    assert [launch.tuning[1].split()[0] for launch in launched] == ["portable"]


def test_a_device_that_cannot_multiply_is_left_to_the_cpu_provider(use_profile, small_device, monkeypatch, tmp_path):
    use_profile("mali", calibrates=True)
    monkeypatch.setattr(calibration, "_try_variant", lambda *_: calibration.Finding(fault="a product came out wrong"))
    options = opencl.session_options(cache_dir=tmp_path)
    with pytest.warns(opencl.FallbackWarning, match="cannot multiply"), opencl.trace() as counters:
        session = ort.InferenceSession(layer_model().SerializeToString(), options)
        session.run(None, {"x": random_array(4, 8)})
    assert (counters.fallbacks, counters.dispatches) == (1, 0)


def test_the_first_process_to_finish_decides_for_all(tmp_path):
    first, second = DiskCache(tmp_path), DiskCache(tmp_path)
    assert (first.write_first("key", b"one"), second.write_first("key", b"two")) == (b"one", b"one")
    next(tmp_path.iterdir()).write_bytes(b"damaged")
    assert (second.write_first("key", b"two"), first.read("key")) == (b"two", b"two")


@pytest.mark.parametrize("are_faster", [False, True])
def test_large_tiles_are_taken_only_where_they_prove_faster(
    device, use_profile, small_device, monkeypatch, tmp_path, are_faster
):
    modest = use_profile("mali", calibrates=True)

    def trial(device, profile, *_):
        return calibration.Finding(1, "", 2 if (profile.accumulators > modest.accumulators) == are_faster else 1)

    monkeypatch.setattr(calibration, "_try_variant", trial)
    calibrated = calibration.calibrated_profile(device, Options.resolve({"cache_dir": tmp_path}))
    assert (calibrated.accumulators > modest.accumulators) == are_faster


@pytest.mark.parametrize(
    ("preamble", "slowdown", "fault"),
    [
        ("", 1, ""),
        ("", 2, ""),
        ("#define sub_group_any(own) 0\n#define sub_group_reduce_min(own) (own)", 1, "came out wrong"),
        ("#error", 1, "build"),
    ],
)
def test_sub_groups_reduce_only_where_they_are_right_and_no_slower(
    device, use_profile, own_sub_groups, small_device, monkeypatch, tmp_path, preamble, slowdown, fault
):
    if own_sub_groups.reducing_width > 256:
        pytest.skip("this device's sub-groups may be wider than a work-group, so that no reduction uses them")
    sub_groups = own_sub_groups._replace(preamble=f"{own_sub_groups.preamble}\n{preamble}")
    use_profile("gpu", calibrates=True, sub_groups=sub_groups)
    seconds = iter([1, slowdown])
    monkeypatch.setattr(calibration, "_try_variant", lambda *_: calibration.Finding(1, "", 1))
    monkeypatch.setattr(calibration, "_least_seconds", lambda _: next(seconds))
    with pytest.warns(RuntimeWarning, match=f"(?i)sub-groups are not used.*{fault}") if fault else nullcontext():
        calibrated = calibration.calibrated_profile(device, Options.resolve({"cache_dir": tmp_path}))
    assert bool(calibrated.sub_groups.reducing_width) == (slowdown == 1 and not fault)
    assert "broadcast" in calibrated.sub_groups.operations
