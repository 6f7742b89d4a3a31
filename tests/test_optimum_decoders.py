"""A decoder layer as Optimum exports it: attention spelled out, and a cache that Concat extends."""

import numpy as np
import pytest
from onnxruntime import IOBinding, OrtValue

import onnxruntime_ep_opencl as opencl
from support.helpers import cpu_session, device_session, parse_model, random_array, relative_error

CACHE = "float[batch,1,past,16]"
INPUTS = f"int64[batch,tokens] ids, int64[batch,total] mask, {CACHE} past_key, {CACHE} past_value"
OUTPUTS = "float[?,?,50] logits{0}, float[?,1,?,16] key{0}, float[?,1,?,16] value{0}"
LAYER = """
    embedded = Gather(words, ids)  x = Unsqueeze(embedded, one)
    query = MatMul(x, to_query)  new_key = MatMul(x, to_key)  new_value = MatMul(x, to_value)
    key{0} = Concat<axis=2>({1}new_key)  value{0} = Concat<axis=2>({2}new_value)
    turned = Transpose<perm=[0,1,3,2]>(key{0})  products = MatMul(query, turned)
    tokens = Shape<start=1>(ids)  total = Shape<start=1>(mask)  earlier = Sub(total, tokens)
    square = Concat<axis=0>(tokens, total)  ones = Expand(one, square)  diagonal = Squeeze(earlier)
    causal = Trilu<upper=0>(ones, diagonal)  padding = Unsqueeze(mask, middle)  both = Mul(causal, padding)
    seen = Cast<to=9>(both)  scores = Where(seen, products, lowest)  weights = Softmax(scores)
    attended = MatMul(weights, value{0})  sum = Add(attended, x)  flat = Squeeze(sum, one)
    logits{0} = MatMul(flat, to_fragment)"""
PLAIN = f"g ({INPUTS}) => ({OUTPUTS.format('')}) {{ {LAYER.format('', 'past_key, ', 'past_value, ')} }}"
MERGED = f"""g ({INPUTS}, bool[1] use_cache_branch) => ({OUTPUTS.format("")}) {{
    logits, key, value = If(use_cache_branch) <
        then_branch = a () => ({OUTPUTS.format("_a")}) {{ {LAYER.format("_a", "past_key, ", "past_value, ")} }},
        else_branch = b () => ({OUTPUTS.format("_b")}) {{ {LAYER.format("_b", "", "")} }}> }}"""
WEIGHTS = {
    "words": random_array(50, 16),
    "to_fragment": random_array(16, 50),
    **{f"to_{name}": random_array(16, 16, seed=seed) / 4 for seed, name in enumerate(("query", "key", "value"))},
    "one": np.array([1]),
    "middle": np.array([1, 2]),
    "lowest": np.finfo(np.float32).min,
}


def greedy_steps(session, place, keep):
    """The logits of each step, for two prompts of which one is padded on the left."""
    ids, mask = np.array([[3, 4, 5, 6], [0, 0, 7, 8]]), np.array([[1, 1, 1, 1], [0, 0, 1, 1]])
    caches = [place(np.zeros((2, 1, 0, 16), np.float32)) for _ in range(2)]
    while True:
        binding = session.io_binding()
        binding.bind_cpu_input("ids", ids)
        binding.bind_cpu_input("mask", mask)
        if session.get_inputs()[-1].name == "use_cache_branch":
            binding.bind_cpu_input("use_cache_branch", np.array([ids.shape[1] == 1]))
        binding.bind_output("logits")
        for name, cache in zip(("key", "value"), caches, strict=True):
            binding.bind_ortvalue_input(f"past_{name}", cache)
            keep(binding, name)
        session.run_with_iobinding(binding)
        logits, *caches = binding.get_outputs()
        yield logits.numpy()[:, -1]
        ids, mask = logits.numpy()[:, -1:].argmax(axis=-1), np.pad(mask, [(0, 0), (0, 1)], constant_values=1)


@pytest.mark.parametrize(
    ("text", "planned_steps"),
    [pytest.param(PLAIN, 1, id="plain"), pytest.param(MERGED, 2, id="merged", marks=pytest.mark.slow)],
)
def test_greedy_decoding_keeps_the_cache_on_the_device(text, planned_steps):
    """A merged model plans each branch when it is first taken. Its condition never leaves the host."""
    model = parse_model(text, WEIGHTS)
    steps = greedy_steps(device_session(model, device_tensors=True), opencl.to_device, opencl.bind_output)
    logits = [next(steps) for _ in range(planned_steps)]
    with opencl.trace() as counters:
        logits += [next(steps) for _ in range(8)]
    reference = greedy_steps(cpu_session(model), OrtValue.ortvalue_from_numpy, IOBinding.bind_output)
    expected = [next(reference) for _ in logits]
    np.testing.assert_array_equal(np.argmax(logits, axis=-1), np.argmax(expected, axis=-1))
    assert relative_error(logits, expected) < 1e-5
    assert counters.dispatches > 0
    assert (counters.compilations, counters.downloads) == (0, 8)
