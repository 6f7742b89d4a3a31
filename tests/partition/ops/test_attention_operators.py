"""ONNX's node suite covers the standard attributes; these tests add changing sizes and ORT's own operators."""

from dataclasses import replace

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import onnxruntime_ep_opencl as opencl
from support.helpers import (
    assert_matches_cpu,
    assert_same,
    cpu_session,
    device_session,
    random_array,
    skip_where_decoding_is_miscompiled,
)
from support.one_node import Weight, assert_node_matches_cpu, node_model, random_integers

I32, F32 = np.int32, np.float32


@pytest.fixture
def use_profile(use_profile, device):
    def use(name, **changes):
        if name != "cpu":
            skip_where_decoding_is_miscompiled(device)
        return use_profile(name, **changes)

    return use


def test_attention_with_a_growing_past_and_a_query_that_sees_nothing():
    def inputs(tokens, past):
        mask = random_array(2, 1, tokens, past + tokens) > -0.5
        mask[1, 0, 0] = False
        new = [random_array(2, heads, tokens, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]
        return *new, mask, random_array(2, 2, past, 8, seed=3), random_array(2, 2, past, 8, seed=4)

    model, feeds = node_model("Attention", *inputs(5, 3), outputs=3, version=23, is_causal=1, dynamic=True)
    later = [dict(zip(feeds, inputs(*sizes), strict=True)) for sizes in ((1, 8), (7, 0))]
    assert assert_matches_cpu(model, [feeds, *later]).compilations == 0
    assert not device_session(model).run(None, feeds)[0][1, :, 0].any()


MASKS = {
    "lengths": I32([5, 2]),
    "ends and starts": I32([5, 4, 1, 0]),
    "keys": I32([[1, 1, 1, 0, 1], [0, 0, 0, 0, 0]]),
    "pairs": I32(random_array(2, 5, 5) > 0),
}


@pytest.mark.parametrize("mask", MASKS)
def test_projected_attention_masks(mask):
    weights, bias = Weight(random_array(16, 40) / 4), Weight(random_array(40))
    inputs = random_array(2, 5, 16), weights, bias, MASKS[mask]
    assert_node_matches_cpu("com.microsoft.Attention", *inputs, num_heads=2, qkv_hidden_sizes=[16, 16, 8], atol=2e-3)


def test_projected_attention_with_a_past_and_a_bias():
    inputs = random_array(2, 3, 16), Weight(random_array(16, 48) / 4), Weight(random_array(48)), None
    settings = {"num_heads": 2, "unidirectional": 1, "scale": 0.2}
    assert_node_matches_cpu("com.microsoft.Attention", *inputs, random_array(2, 2, 2, 4, 8), outputs=2, **settings)
    assert_node_matches_cpu("com.microsoft.Attention", *inputs, None, random_array(1, 2, 3, 3), **settings)


def test_quantised_attention():
    weights = Weight(random_integers(np.int8, 16, 48) // 2), Weight(random_array(48))
    scales = F32(0.01), Weight(abs(random_array(48)) / 100)
    inputs = random_integers(np.uint8, 2, 5, 16), *weights, *scales, MASKS["lengths"], np.uint8(120)
    assert_node_matches_cpu("com.microsoft.QAttention", *inputs, num_heads=2)


def test_multi_head_attention():
    query, key, value = (random_array(2, 3, 16, seed=seed) for seed in range(3))
    past = random_array(2, 2, 2, 8), random_array(2, 2, 2, 8, seed=1)
    inputs = query, key, value, Weight(random_array(48)), I32([[1, 0, 1, 1, 1]] * 2), random_array(2, 1, 3, 5), *past
    assert_node_matches_cpu("com.microsoft.MultiHeadAttention", *inputs, outputs=3, num_heads=2, unidirectional=1)
    assert_node_matches_cpu("com.microsoft.MultiHeadAttention", query, *past, Weight(random_array(48)), num_heads=2)


def test_one_way_attention_to_more_keys_than_queries():
    inputs = random_array(2, 2, 16), random_array(2, 4, 16), random_array(2, 4, 16, seed=1), None
    lengths_and_offsets = I32([4, 3, 0, 2, 4, 0, 4, 8])
    assert_node_matches_cpu(
        "com.microsoft.MultiHeadAttention", *inputs, lengths_and_offsets, num_heads=2, unidirectional=1
    )


def angles(rows, pairs):
    return [Weight(function(random_array(rows, pairs) * 3)) for function in (np.cos, np.sin)]


@pytest.mark.parametrize(
    ("x", "ids", "attributes"),
    [
        (random_array(2, 3, 32), np.int64([4]), {}),
        (random_array(2, 2, 3, 16), np.int64([[0, 9, 2], [5, 6, 7]]), {"interleaved": 1}),
        (random_array(2, 3, 48), np.int64([[0, 9, 2], [5, 6, 7]]), {"rotary_embedding_dim": 16, "num_heads": 2}),
    ],
)
def test_rotary_embedding(x, ids, attributes):
    assert_node_matches_cpu("com.microsoft.RotaryEmbedding", x, ids, *angles(10, 8), **attributes)


def test_a_position_outside_the_table_is_an_error():
    model, feeds = node_model("com.microsoft.RotaryEmbedding", random_array(2, 3, 32), np.int64([8]), *angles(10, 8))
    with pytest.raises((Fail, InvalidArgument), match="outside the table"):
        device_session(model).run(None, feeds)


def cached_inputs(tokens, lengths, room, *, packed=False, channels=16, dtype=F32):
    """Four heads share two. `room` is the size of the past, of which each text uses its length less `tokens`."""
    batch = len(lengths)
    new = [random_array(batch, tokens, heads * channels, dtype=dtype, seed=n) for n, heads in enumerate((4, 2, 2))]
    past = [random_array(batch, 2, room, channels, dtype=dtype, seed=seed) for seed in (3, 4)]
    return [*([np.concatenate(new, 2), None, None] if packed else new), *past, I32(lengths) - 1, I32(max(lengths))]


def cached_model(inputs, *more, **attributes):
    settings = {"outputs": 3, "dynamic": True, "num_heads": 4, "kv_num_heads": 2}
    return node_model("com.microsoft.GroupQueryAttention", *inputs, *more, **settings, **attributes)


@pytest.mark.parametrize("profile", [None, pytest.param("tensor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("packed", "channels", "more", "attributes"),
    [
        (False, 16, [], {"softcap": 2.0, "scale": 0.4}),
        (True, 32, angles(400, 16), {"do_rotary": 1}),
        (False, 24, [], {"local_window_size": 4, "smooth_softmax": 1}),
        (False, 32, angles(400, 8), {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 9}),
    ],
)
def test_group_query_attention_compiles_once(packed, channels, more, attributes, profile, use_profile):
    use_profile(profile)
    steps = [(5, [5, 5], 0), (1, [6, 6], 5), (1, [300, 7], 320), (70, [70], 0), (66, [75], 9), (3, [9], 6)]
    calls = [
        cached_model(cached_inputs(*step, packed=packed, channels=channels), *more, **attributes) for step in steps
    ]
    model, feeds = calls[0][0], [feeds for _, feeds in calls]
    assert assert_matches_cpu(model, feeds).dispatches == 2  # the first finds the lengths, for all layers
    session = device_session(model)
    session.run(None, feeds[0])
    with opencl.trace() as counters:
        for later in feeds[1:]:
            session.run(None, later)
    assert counters.compilations == 0


@pytest.mark.oclgrind
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_group_query_attention_with_positions_a_bias_and_sinks(profile, use_profile):
    use_profile(profile)
    more = *angles(12, 8), np.int64([[3], [11]]), random_array(2, 1, 1, 6), Weight(random_array(4))
    assert_matches_cpu(*cached_model(cached_inputs(1, [6, 4], 5), *more, do_rotary=1))


@pytest.mark.parametrize("profile", [None, "gpu"])
def test_a_windowed_cache_drops_its_oldest_positions(profile, use_profile):
    use_profile(profile)
    settings = {"do_rotary": 1, "local_window_size": 4, "sliding_window_cache": 1}
    model, feeds = cached_model(cached_inputs(1, [1], 6), *angles(99, 8), **settings)
    session, reference, total = device_session(model, device_tensors=True), cpu_session(model), 0
    past = [feeds["in3"], feeds["in4"]]
    for tokens in (3, 1, 1, 1, 1, 1, 70, 1, 2):
        total += tokens
        inputs = cached_inputs(tokens, [total], 6)
        feeds = cached_model([*inputs[:3], *past, *inputs[5:]])[1]
        binding, caches = bound_in_place(session, feeds)
        session.run_with_iobinding(binding)
        expected, *past = reference.run(None, feeds)
        kept = total if total <= 6 else 4 + (total - 7) % 3
        results = [binding.get_outputs()[0].numpy(), *(opencl.to_host(cache)[:, :, :kept] for cache in caches)]
        assert_same(results, [expected, *(cache[:, :, :kept] for cache in past)])


def test_heads_are_normalised_before_they_are_rotated():
    """The CPU provider refuses the gains as inputs, so it is given heads that are normalised already."""
    inputs, gains = cached_inputs(3, [7], 4), [random_array(16, seed=seed) for seed in range(2)]
    more = *angles(9, 8), *[None] * 5, *map(Weight, gains)
    model, feeds = cached_model(inputs, *more, do_rotary=1, qk_norm_epsilon=0.1)
    for number, gain in enumerate(gains):
        heads = inputs[number].reshape(1, 3, -1, 16)
        inputs[number] = (heads / np.sqrt(np.mean(heads**2, axis=3, keepdims=True) + 0.1) * gain).reshape(1, 3, -1)
    plain, plain_feeds = cached_model(inputs, *more[:2], do_rotary=1)
    assert_same(device_session(model).run(None, feeds), cpu_session(plain).run(None, plain_feeds))


def test_a_float16_cache_is_written_by_the_same_launch():
    counters = assert_matches_cpu(*cached_model(cached_inputs(1, [6], 5, dtype=np.float16)), rtol=2e-3, atol=2e-3)
    assert counters.dispatches <= 3  # the others find the lengths, and on a CPU round the output


@pytest.mark.oclgrind
@pytest.mark.parametrize(("profile", "heads", "channels"), [("gpu", 14, 24), ("mali", 4, 16)])
@pytest.mark.slow
def test_a_long_context_is_split_over_the_device(use_profile, device, profile, heads, channels):
    use_profile(profile, info=replace(device.info, compute_units=32))
    length = 2100 if profile == "gpu" else 300
    inputs = cached_inputs(1, [length, 3], length, channels=channels)
    inputs[0] = random_array(2, 1, heads * channels)
    sinks = *[None] * 4, Weight(random_array(heads))
    model, feeds = node_model(
        "com.microsoft.GroupQueryAttention", *inputs, *sinks, outputs=3, num_heads=heads, kv_num_heads=2
    )
    assert assert_matches_cpu(model, feeds).dispatches == 3  # the lengths, the splits, and their sum


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["tensor", "gpu", "cpu"])
def test_a_long_prompt_skips_the_keys_that_it_cannot_see(use_profile, device, profile):
    use_profile(profile, info=replace(device.info, compute_units=2))
    assert_matches_cpu(*cached_model(cached_inputs(300, [340], 400, channels=32), *angles(400, 16), do_rotary=1))


def bound_in_place(session, feeds):
    binding, caches = session.io_binding(), [opencl.to_device(feeds[name]) for name in ("in3", "in4")]
    for name, array in feeds.items():
        binding.bind_cpu_input(name, np.asarray(array))
    binding.bind_output("out0")
    for number, cache in enumerate(caches):
        binding.bind_ortvalue_input(f"in{3 + number}", cache)
        binding.bind_ortvalue_output(f"out{1 + number}", cache)
    return binding, caches


def test_a_cache_is_extended_in_place():
    model, feeds = cached_model(cached_inputs(1, [6, 3], 16))
    session = device_session(model, device_tensors=True)
    output, *presents = session.run(None, feeds)
    binding, caches = bound_in_place(session, feeds)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.get_outputs()[0].numpy(), output)
    for cache, present in zip(caches, presents, strict=True):
        np.testing.assert_array_equal(opencl.to_host(cache)[0, :, :6], present[0, :, :6])
        np.testing.assert_array_equal(opencl.to_host(cache)[1, :, :3], present[1, :, :3])
    np.testing.assert_array_equal(opencl.to_host(caches[0])[:, :, 6:], feeds["in3"][:, :, 6:])


@pytest.mark.parametrize(("last", "total"), [(6, 6), (-2, 6), (9, 9)])
def test_lengths_that_do_not_fit_the_cache_are_an_error(last, total):
    model, feeds = cached_model(cached_inputs(1, [6], 9))
    session = device_session(model, device_tensors=True)
    binding, caches = bound_in_place(session, feeds | {"in5": I32([last]), "in6": np.array(total, I32)})
    with pytest.raises(RuntimeError, match="seqlens_k"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(opencl.to_host(caches[0]), feeds["in3"])
    assert np.isfinite(session.run(None, feeds)[0]).all()
