from onnxruntime_ep_opencl.device.spinning import Spinning


def bursts(count, runs, pause):
    """For each burst of runs of a millisecond, whether each run may spin."""
    spinning, now, answers = Spinning(), 1000.0, []
    for _ in range(count):
        answers.append([])
        now += pause
        for _ in range(runs):
            spinning.begin_run(now)
            answers[-1].append(spinning.is_allowed())
            spinning.end_run(now + 0.001)
            now += 0.0011
    return answers


def test_one_run_on_each_frame_never_spins():
    assert not any(map(any, bursts(300, 1, 0.032)))


def test_several_runs_on_each_frame_seldom_spin():
    assert sum(map(any, bursts(300, 10, 0.022))) < 10


def test_a_burst_spins_from_its_second_run_and_a_long_one_always_comes_to():
    answers = bursts(20, 100, 0.05)
    assert all(answers[0][1:]) and all(all(burst[30:]) for burst in answers)
