import sys

from onnxruntime_ep_opencl.common import finalizers


class Owner:
    pass


def test_a_finalizer_makes_its_calls_once_and_runs_no_python():
    owner, released, frames, before = Owner(), [], [], set(finalizers._pending)
    finalizers.on_collection(owner, released.append, [(1,), (2,)])
    assert not released
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
    del owner
    sys.setprofile(None)
    assert released == [1, 2] and not frames and before.issuperset(finalizers._pending)
