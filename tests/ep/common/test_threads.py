import threading

import pytest

from onnxruntime_ep_opencl.common.threads import map_on_threads


def test_work_overlaps_and_results_keep_their_order():
    together = threading.Barrier(3, timeout=30)

    def square(number):
        together.wait()
        return number * number

    assert map_on_threads(square, range(6), 3) == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("caller_fails", [True, False])
def test_a_failure_is_raised_after_the_job_in_progress(failure, caller_fails):
    together, finished = threading.Barrier(2, timeout=30), []

    def job(_):
        together.wait()
        if (threading.current_thread() is threading.main_thread()) == caller_fails:
            raise failure
        threading.Event().wait(0.05)
        finished.append(True)

    with pytest.raises(failure):
        map_on_threads(job, range(2), 2)
    assert finished == [True]
