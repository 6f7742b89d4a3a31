"""A key-value cache in host memory that is bound as both the past and the present."""

import numpy as np
import pytest
from onnxruntime import OrtValue

import onnxruntime_ep_opencl as opencl
from scripts.benchmark.decoder import Decoder, build
from support.helpers import cpu_session, device_session, relative_error

SIZES = Decoder(layers=1, heads=4, cache_heads=2, channels=16, inner=32, vocabulary=64, int4=False)


@pytest.fixture(scope="module")
def sessions():
    return device_session(build(SIZES)), cpu_session(build(SIZES))


def run(session, caches, ids, mask):
    binding = session.io_binding()
    binding.bind_cpu_input("input_ids", np.array(ids))
    binding.bind_cpu_input("attention_mask", np.array(mask, np.int64))
    binding.bind_output("logits")
    for name, cache in zip(("0.key", "0.value"), caches, strict=True):
        binding.bind_ortvalue_input(f"past_key_values.{name}", value := OrtValue.ortvalue_from_numpy(cache))
        binding.bind_ortvalue_output(f"present.{name}", value)
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


def noise(batch, capacity):
    return np.random.default_rng(0).standard_normal((2, batch, 2, capacity, 16), np.float32)


@pytest.mark.parametrize(
    ("lengths", "tokens", "total"),
    [([5], 5, 5), ([9], 1, 9), ([9], 4, 9), ([9], 1, 30), ([3, 12, 7], 1, 12), ([2500], 1, 2500), ([3000], 1, 3000)],
)
def test_only_the_new_positions_change(sessions, lengths, tokens, total):
    before, batch = noise(len(lengths), 3000), len(lengths)
    ours, theirs = before.copy(), before.copy()
    ids, mask = np.arange(batch * tokens).reshape(batch, tokens), np.arange(total) < np.array(lengths)[:, None]
    assert relative_error(run(sessions[0], ours, ids, mask), run(sessions[1], theirs, ids, mask)) < 1e-4
    for text, length in enumerate(lengths):
        new = np.s_[:, text, :, length - tokens : length]
        np.testing.assert_allclose(ours[new], theirs[new], atol=1e-4)
        before[new] = ours[new]
    np.testing.assert_array_equal(ours, before)


def test_what_the_program_changes_between_runs_is_seen(sessions):
    results = []
    for session in sessions:
        caches = noise(1, 64)
        run(session, caches, [[1, 2, 3]], [[1] * 3])
        caches[1, 0, 1, 1] += 5
        results.append(run(session, caches, [[4]], [[1] * 4]))
    assert relative_error(*results) < 1e-4


def test_unused_positions_take_no_device_memory(sessions):
    run(sessions[0], noise(1, 8), [[4]], [[1] * 4])
    caches, before = noise(1, 50_000), opencl.device_bytes()
    with opencl.trace() as counters:
        run(sessions[0], caches, [[4]], [[1] * 4])
    assert counters.dispatches > 0 and counters.peak_device_bytes - before < caches.nbytes / 100


def test_a_run_that_fails_leaves_the_cache_alone(sessions):
    caches = noise(1, 64)
    with pytest.raises(Exception, match="out of"):
        run(sessions[0], caches, [[SIZES.vocabulary]], [[1] * 4])
    np.testing.assert_array_equal(caches, noise(1, 64))
