"""The published MiniLM, as downloaded."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import onnxruntime_ep_opencl as opencl
from support.helpers import cpu_session, device_session, relative_error, run_python


@pytest.fixture(scope="module")
def path():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.fixture(scope="module")
def session(path):
    session = device_session(path)
    session.run(None, sentences(2, 9))
    return session


def sentences(batch, length):
    """Every sentence after the first ends in padding."""
    ids = np.random.default_rng([batch, length]).integers(1000, 30000, (batch, length))
    mask = np.ones_like(ids)
    mask[1:, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def in_a_new_process(path, folder, **options):
    """The output's bytes, the programs built, and the most that were built at once."""
    np.savez(folder / "feeds.npz", **sentences(2, 9))
    printed = run_python(
        f"""
        import numpy as np
        import onnxruntime_ep_opencl as opencl
        from support.helpers import device_session

        with opencl.trace() as counters:
            (result,) = device_session({path!r}, **{options!r}).run(None, dict(np.load({str(folder / "feeds.npz")!r})))
        assert counters.dispatches > 0
        print(result.tobytes().hex(), counters.compilations, counters.peak_compile_workers)
        """,
        timeout=300,
    ).stdout.split()
    return bytes.fromhex(printed[0]), int(printed[1]), int(printed[2])


def test_any_batch_and_length_matches_the_cpu_with_no_further_build(path, session):
    reference = cpu_session(path)
    for sizes in [(1, 1), (1, 2), (1, 16), (3, 37), (1, 128), (32, 1), (32, 17), (1, 512)]:
        with opencl.trace() as counters:
            (result,) = session.run(None, sentences(*sizes))
        assert relative_error(result, reference.run(None, sentences(*sizes))[0]) < 1e-4, sizes
        assert 0 < counters.dispatches <= 60
        assert (counters.compilations, counters.waits, counters.uploads, counters.downloads) == (0, 1, 3, 1)


def test_a_second_process_builds_nothing_and_gives_the_same_bits(path, session, tmp_path):
    result, compilations, _ = in_a_new_process(path, tmp_path)
    assert compilations == 0
    assert result == session.run(None, sentences(2, 9))[0].tobytes()


@pytest.mark.release
def test_one_compile_worker_and_four_give_the_same_bits(path, tmp_path):
    alone = in_a_new_process(path, tmp_path, compile_workers=1, cache_dir=str(tmp_path / "one"))
    together = in_a_new_process(path, tmp_path, compile_workers=4, cache_dir=str(tmp_path / "four"))
    assert alone[:2] == together[:2]
    assert alone[2] == 1 < together[2] <= 4
