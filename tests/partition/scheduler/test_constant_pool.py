from support.helpers import assert_matches_cpu, parse_model, random_array
from support.planning import plan_of


def test_a_layers_weights_are_one_argument_and_a_shared_one_is_held_once(use_profile):
    profile = use_profile("gpu")
    weights = {name: random_array(70, seed=seed) for seed, name in enumerate(["first", "second", "shared"])}
    weights |= {"v": random_array(70, 70) / 8, "w": random_array(70, 70, seed=1) / 8}
    model = parse_model(
        """g (float[5,70] x) => (float[5,70] y) {
            a = MatMul(x, v)  b = Add(a, first)  c = Mul(b, shared)
            d = MatMul(c, w)  e = Add(d, second)  y = Mul(e, shared) }""",
        weights,
    )
    feeds = {"x": random_array(5, 70)}
    assert_matches_cpu(model, feeds)
    plan = plan_of(model, feeds, profile)
    assert [len(kernel.buffers) for kernel in plan.kernels] == [4, 4]
    assert len(plan.weights) == 3
