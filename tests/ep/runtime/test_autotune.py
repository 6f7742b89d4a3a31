import numpy as np
import onnx
from typer.testing import CliRunner

from onnxruntime_ep_opencl.cli.main import app
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.kernels_cl.target.profiles import profile_for
from onnxruntime_ep_opencl.runtime import autotune
from onnxruntime_ep_opencl.runtime.executor import Executor
from onnxruntime_ep_opencl.runtime.tuning_db import tuned_profile
from support.helpers import assert_matches_cpu, layer_model, random_array


def test_tune_stores_winners_that_later_sessions_use(device, monkeypatch, tmp_path):
    monkeypatch.setattr(device, "profile", profile_for(device.info, "gpu"))
    monkeypatch.setenv("ORT_OPENCL_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(layer_model(), tmp_path / "m.onnx")
    # The second candidate is made to win, so that using it differs from the default.
    times = iter([200, 100])
    measure = autotune._times
    monkeypatch.setattr(autotune, "_times", lambda *arguments: dict.fromkeys(measure(*arguments), next(times)))
    result = CliRunner().invoke(app, ["tune", str(tmp_path / "m.onnx"), "--shape", "N=4", "--candidates", "2"])
    assert result.exit_code == 0, result.output
    (winner,) = tuned_profile(device.profile, Options.resolve(), device).tuned.items()

    launched = []
    run = Executor.run

    def run_and_note(executor, inputs, *rest):
        monkeypatch.setattr(Executor, "run", run)
        launched.extend(launch.tuning for launch in executor.profile(inputs))
        run(executor, inputs, *rest)

    monkeypatch.setattr(Executor, "run", run_and_note)
    assert_matches_cpu(layer_model(), {"x": random_array(4, 8)})
    assert launched == [winner]


def test_a_trial_with_other_results_never_wins():
    trials = [autotune.Trial({("p", "default"): 100}), autotune.Trial({("p", "wrong"): 1}, "its results differ")]
    assert autotune.winners(trials) == {"p": ("default", 100, 100)}
    assert not autotune._agree([np.array([1.0, 2.01])], [np.array([1.0, 2.0])], 1e-4)
    assert not autotune._agree([np.array([np.nan])], [np.array([1.0])], 1e-4)
