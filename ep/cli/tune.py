"""`ort-opencl tune`."""

from rich.progress import track

from onnxruntime_ep_opencl.cli.errors import CommandError
from onnxruntime_ep_opencl.cli.output import console, counted, say
from onnxruntime_ep_opencl.cli.profile import subgraph_runs
from onnxruntime_ep_opencl.cli.workload import Workload, require_launches
from onnxruntime_ep_opencl.runtime import autotune
from onnxruntime_ep_opencl.runtime.self_test import trusted_profile
from onnxruntime_ep_opencl.runtime.tuning_db import store_winners


def tune_model(workload: Workload, candidates: int) -> None:
    if workload.device.profile.is_cpu:
        raise CommandError("a CPU device has one tile for each product, so there is nothing to tune")
    session = workload.device_session()
    runs = subgraph_runs(session, workload.feeds)
    require_launches(len(runs))
    trials = (trial for executor, inputs in runs for trial in autotune.trials(executor, inputs, range(candidates)))
    done = list(track(trials, "Trying tiles", len(runs) * candidates, console=console(stderr=True), transient=True))
    winners = autotune.winners(done)
    profile = trusted_profile(workload.device, runs[0][0].options)
    store_winners(
        profile, workload.options, workload.device, {problem: tile for problem, (tile, _, _) in winners.items()}
    )
    for reason in dict.fromkeys(trial.rejected.splitlines()[0] for trial in done if trial.rejected):
        say(f"Some candidates were rejected: {reason}", stderr=True)
    before = sum(default for _, _, default in winners.values()) / 1e6
    after = sum(best for _, best, _ in winners.values()) / 1e6
    say(f"{counted(len(winners), 'product')} tuned on {workload.device.info.name}: {before:.3f} ms -> {after:.3f} ms.")
    say("New sessions on this device use the winners.")
