from onnxruntime_ep_opencl.runtime.executable import Executable
from support.helpers import assert_matches_cpu, parse_model, random_array


def test_a_layers_weights_are_one_argument_and_a_shared_one_is_held_once(use_profile, monkeypatch):
    use_profile("gpu")
    plans, enqueue = [], Executable.enqueue
    monkeypatch.setattr(Executable, "enqueue", lambda executable: plans.append(executable.plan) or enqueue(executable))
    weights = {name: random_array(70, seed=seed) for seed, name in enumerate(["first", "second", "shared"])}
    weights |= {"v": random_array(70, 70) / 8, "w": random_array(70, 70, seed=1) / 8}
    model = parse_model(
        """g (float[5,70] x) => (float[5,70] y) {
            a = MatMul(x, v)  b = Add(a, first)  c = Mul(b, shared)
            d = MatMul(c, w)  e = Add(d, second)  y = Mul(e, shared) }""",
        weights,
    )
    assert_matches_cpu(model, {"x": random_array(5, 70)})
    assert [len(kernel.buffers) for kernel in plans[0].kernels] == [4, 4]
    assert len(plans[0].weights) == 3
