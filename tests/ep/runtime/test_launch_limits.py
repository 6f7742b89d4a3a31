"""Watchdogs, and kernels that allow fewer work-items than the device."""

from dataclasses import replace

from onnxruntime_ep_opencl.device import driver
from onnxruntime_ep_opencl.runtime import group_limits
from onnxruntime_ep_opencl.runtime.bound_plan import BoundPlan
from support.helpers import assert_matches_cpu, parse_model, random_array


def attention_layer():
    return parse_model(
        """g (float[1,L,16] x) => (float[1,L,16] y) {
            q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(q)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, q) }""",
        {"w": random_array(16, 16) / 8},
    )


def test_a_launch_that_would_take_too_long_is_made_in_parts(use_profile, device, monkeypatch):
    use_profile("gpu", cycles_per_second=1e4, info=replace(device.info, compute_units=2))
    launched, resize = [], BoundPlan.resize

    def counting(bound, sizes):
        resize(bound, sizes)
        key = driver.launch.call()[:8]
        calls = dict(zip(bound.active, bound.launch_calls(bound.active), strict=True))
        launched.append({bound.plan.kernels[number].name: call.count(key) for number, call in calls.items()})

    monkeypatch.setattr(BoundPlan, "resize", counting)
    assert_matches_cpu(attention_layer(), [{"x": random_array(1, length, 16)} for length in (9, 700, 9, 500)])
    assert [min(counts.values()) > 1 for counts in launched] == [False, True, False, True]
    assert set(launched[1]) == {"contraction_portable", "attention_portable"}


def test_a_kernel_with_a_lower_limit_than_the_device_gets_smaller_groups(use_profile, monkeypatch):
    use_profile("gpu")
    monkeypatch.setattr(group_limits, "group_limit", lambda *_: 48)
    sizes, resize = set(), BoundPlan.resize
    monkeypatch.setattr(
        BoundPlan, "resize", lambda b, s: sizes.update(k.group_size for k in b.plan.kernels) or resize(b, s)
    )
    assert_matches_cpu(attention_layer(), {"x": random_array(1, 70, 16)})
    assert max(sizes) == 32
