import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import jinja2
import numpy as np
import pyopencl as cl
import pytest

from onnxruntime_ep_opencl.common import disk_cache
from onnxruntime_ep_opencl.common.options import Options
from onnxruntime_ep_opencl.common.tracing import trace
from onnxruntime_ep_opencl.compiler import pool, programs
from onnxruntime_ep_opencl.compiler.pool import BuildError
from onnxruntime_ep_opencl.compiler.programs import build_programs
from onnxruntime_ep_opencl.compiler.template_cache import TemplateCache
from onnxruntime_ep_opencl.device.devices import open_device
from support.helpers import is_pocl, run_python


def storing(number):
    return f"kernel void run(global int *x) {{ x[0] = {number}; }}"


def stored_by(programs):
    device = open_device()
    buffer = cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 4)
    result = np.zeros(1, np.int32)
    numbers = []
    for program in programs:
        cl.Kernel(program, "run")(queue := cl.CommandQueue(device.context), (1,), (1,), buffer)
        cl.enqueue_copy(queue, result, buffer)
        numbers.append(int(result[0]))
    return numbers


@pytest.fixture
def options(tmp_path):
    return Options(compile_workers=2, cache_dir=tmp_path / "cache")


def compilations_in_new_process(options, folder):
    script = folder / "unguarded.py"
    code = f"""
        from onnxruntime_ep_opencl.common.options import Options
        from onnxruntime_ep_opencl.compiler.programs import build_programs
        from onnxruntime_ep_opencl.device.devices import open_device
        from onnxruntime_ep_opencl.common.tracing import trace
        with trace() as counters:
            build_programs(open_device(), [{storing(1)!r}], Options.resolve())
        print(counters.compilations)
    """
    script.write_text(textwrap.dedent(code))
    environment = os.environ | {"ORT_OPENCL_CACHE_DIR": str(options.cache_dir)}
    return int(subprocess.check_output([sys.executable, script], env=environment, timeout=120))


def test_builds_overlap_and_equal_sources_are_built_once(options):
    sources = [storing(number) for number in (1, 2, 1, 3)]
    with trace() as counters:
        programs = build_programs(open_device(), sources, options)
    assert stored_by(programs) == [1, 2, 1, 3]
    assert (counters.compilations, counters.peak_compile_workers) == (3, 2)


def test_pocl_compiles_nothing_at_a_first_launch(device, tmp_path):
    if not is_pocl(device) or not device.profile.is_cpu:
        pytest.skip("only PoCL compiles for each group size")
    source = f"""
        from pathlib import Path
        import pyopencl as cl
        from onnxruntime_ep_opencl.common.options import Options
        from onnxruntime_ep_opencl.compiler.programs import build_programs
        from onnxruntime_ep_opencl.device.devices import open_device
        context = open_device().context
        (program,) = build_programs(open_device(), [{storing(1)!r}], Options.resolve())
        compiled = set(Path({str(tmp_path)!r}).rglob("*.so"))
        cl.Kernel(program, "run")(cl.CommandQueue(context), (3,), (1,), cl.Buffer(context, 0, 4)).wait()
        assert compiled and set(Path({str(tmp_path)!r}).rglob("*.so")) == compiled
    """
    caches = {name: str(tmp_path / name) for name in ("POCL_CACHE_DIR", "ORT_OPENCL_CACHE_DIR")}
    run_python(source, POCL_WORK_GROUP_SPECIALIZATION="1", **caches)


@pytest.mark.parametrize("frozen", [False, True])
def test_pocl_puts_no_file_of_another_process_into_a_binary(device, tmp_path, frozen):
    """One that is renamed meanwhile makes a binary that aborts whoever loads it."""
    if not is_pocl(device):
        pytest.skip("only PoCL makes a binary from a folder")
    source = f"""
        import sys
        from pathlib import Path
        from onnxruntime_ep_opencl.common.options import Options
        from onnxruntime_ep_opencl.compiler.programs import build_programs
        from onnxruntime_ep_opencl.device.devices import open_device
        sys.frozen, root = {frozen}, Path({str(tmp_path)!r})
        for name in ("first", "second"):
            build_programs(open_device(), [{storing(1)!r}], Options(cache_dir=root / name))
            assert (libraries := list(root.glob("pocl/**/*.so")))
            for library in libraries:
                library.with_name("partial").write_text("half written")
    """
    run_python(source, POCL_CACHE_DIR=str(tmp_path / "pocl"))
    entries = [path.read_bytes() for path in tmp_path.glob("second/*/*.bin")]
    assert any(b"ELF" in entry for entry in entries) and not any(b"half written" in entry for entry in entries)


def test_pocl_keeps_nothing_more_when_a_source_is_built_again(device, tmp_path):
    if not is_pocl(device):
        pytest.skip("only PoCL makes a binary from a folder")
    (temporary := tmp_path / "temporary").mkdir()
    source = f"""
        import os, sys
        from pathlib import Path
        from onnxruntime_ep_opencl.common.options import Options
        from onnxruntime_ep_opencl.compiler.programs import build_programs
        from onnxruntime_ep_opencl.device.devices import open_device
        for name in ("first", "second"):
            build_programs(open_device(), [{storing(1)!r}], Options(cache_dir=Path(os.environ["CACHES"], name)))
        if hasattr(os, "fork"):
            os.waitpid(os.fork() or sys.exit(), 0)
        (own,) = Path({str(temporary)!r}).glob("ort-opencl-builds-*")
        assert os.name != "posix" or own.stat().st_mode & 0o077 == 0
    """
    kept = []
    for name in ("one", "other"):
        run_python(source, POCL_CACHE_DIR=str(tmp_path / "pocl"), TMPDIR=str(temporary), CACHES=str(tmp_path / name))
        kept.append({*tmp_path.glob("pocl/*/*/program.bc")})
    assert kept[0] and kept[0] == kept[1]
    assert not [*temporary.glob("ort-opencl-builds-*")]


def test_builds_that_overlap_or_follow_a_failure_share_no_folder():
    isolation = programs._Isolation(is_needed=True)
    with isolation.worker_flags("a") as first, isolation.worker_flags("a") as second:
        assert first == [] != second
    with pytest.raises(pool.WorkerDied), isolation.worker_flags("a") as flags:
        assert flags == []
        raise pool.WorkerDied
    with isolation.worker_flags("a") as flags:
        assert flags not in ([], second)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of such a mount")
def test_nothing_is_built_where_it_could_not_be_loaded(monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    isolation = programs._Isolation(is_needed=True)
    with isolation.worker_flags("a") as flags:
        assert flags and not isolation.settings


def test_threads_share_one_build(options):
    with trace() as counters, ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: build_programs(open_device(), [storing(1)], options)[0], range(4)))
    assert stored_by(results) == [1] * 4
    assert counters.compilations == 1


def test_a_second_process_builds_only_what_is_damaged(options, tmp_path):
    build_programs(open_device(), [storing(1)], options)
    assert compilations_in_new_process(options, tmp_path) == 0
    for path in options.cache_dir.rglob("*.bin"):
        path.write_bytes(path.read_bytes()[:-7])
    assert compilations_in_new_process(options, tmp_path) == 1


def test_a_failed_build_gives_its_log_and_is_not_tried_again(options):
    broken = "kernel void run() { no_such_name; }"
    with pytest.raises(BuildError, match="no_such_name"):
        build_programs(open_device(), [broken], options)
    with trace() as counters, pytest.raises(BuildError, match="no_such_name"):
        build_programs(open_device(), [broken], options)
    assert counters.peak_compile_workers == 0
    assert stored_by(build_programs(open_device(), [storing(2)], options)) == [2]


def test_killed_workers_are_replaced(options):
    programs.prestart(open_device(), options)
    workers = programs._compiler_of(open_device()).pool.idle
    assert len(workers) >= 2
    for worker in workers:
        worker.process.kill()
    assert stored_by(build_programs(open_device(), [storing(3)], options)) == [3]


def test_a_kernel_is_built_later_after_every_worker_has_died(options, monkeypatch):
    ask = pool.Worker.ask

    def die(worker, request):
        worker.process.kill()
        return ask(worker, request)

    with monkeypatch.context() as patch, pytest.raises(BuildError, match="process ended"):
        patch.setattr(pool.Worker, "ask", die)
        build_programs(open_device(), [storing(4)], options)
    assert stored_by(build_programs(open_device(), [storing(4)], options)) == [4]


def test_the_last_attempt_is_cautious_and_its_worker_is_not_kept(options, monkeypatch):
    start, ask, cautious = pool.Worker.__init__, pool.Worker.ask, []

    def note(worker, greeting, settings):
        start(worker, greeting, settings)
        cautious.extend([worker] * (settings.items() >= pool._CAUTIOUS.items()))

    def die_unless_cautious(worker, request):
        if worker not in cautious:
            worker.process.kill()
        return ask(worker, request)

    monkeypatch.setattr(pool.Worker, "__init__", note)
    monkeypatch.setattr(pool.Worker, "ask", die_unless_cautious)
    assert stored_by(build_programs(open_device(), [storing(4)], options)) == [4]
    assert [worker.process.poll() is None for worker in cautious] == [False]


def test_a_program_is_loaded_later_after_the_driver_had_no_memory_for_it(options, monkeypatch):
    def fail(*arguments):
        raise programs.driver.DriverError("a build", cl.status_code.OUT_OF_HOST_MEMORY)

    with monkeypatch.context() as patch, pytest.raises(BuildError, match="OUT_OF_HOST_MEMORY"):
        patch.setattr(programs.driver, "build", fail)
        build_programs(open_device(), [storing(4)], options)
    assert stored_by(build_programs(open_device(), [storing(4)], options)) == [4]


@pytest.mark.parametrize("host", ["frozen", "embedding", "unknown"])
def test_a_host_that_is_not_python_is_not_started_again(host, options, monkeypatch, tmp_path):
    application = tmp_path / ("python-tool" if host == "frozen" else "server")
    application.touch()
    monkeypatch.setattr(sys, "executable", None if host == "unknown" else str(application))
    monkeypatch.setattr(sys, "frozen", host == "frozen", raising=False)
    monkeypatch.delattr(pool, "Worker")
    programs.prestart(open_device(), options)
    with trace() as counters:
        assert stored_by(build_programs(open_device(), [storing(5), storing(6)], options)) == [5, 6]
    assert (counters.compilations, counters.peak_compile_workers) == (2, 0)
    with pytest.raises(BuildError, match="no_such_name"):
        build_programs(open_device(), ["kernel void run() { no_such_name; }"], options)


def test_an_interrupted_build_does_not_answer_the_next_one(options, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pool.pickle, "load", interrupt)
        build_programs(open_device(), [storing(1)], options)
    assert stored_by(build_programs(open_device(), [storing(2)], options)) == [2]
    assert stored_by(build_programs(open_device(), [storing(1)], options)) == [1]


def test_an_unusable_cache_folder_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    options = Options(compile_workers=1, cache_dir=tmp_path / "file")
    assert stored_by(build_programs(open_device(), [storing(1), storing(2)], options)) == [1, 2]
    assert caplog.text.count("cannot be cached") == 1


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions")
def test_a_folder_that_others_can_write_is_not_trusted(tmp_path):
    entries = disk_cache.DiskCache(tmp_path / "device")
    entries.write("key", b"code")
    assert entries.read("key") == b"code"
    assert entries.folder.stat().st_mode & 0o077 == 0
    entries.folder.chmod(0o777)
    assert entries.read("key") is None


def test_a_template_is_compiled_again_only_when_it_changes(tmp_path):
    compiled = []

    class Environment(jinja2.Environment):
        def compile(self, source, *arguments):
            compiled.append(source)
            return super().compile(source, *arguments)

    def render(source):
        templates = TemplateCache(disk_cache.DiskCache(tmp_path / "device"))
        return Environment(loader=jinja2.DictLoader({"k": source}), bytecode_cache=templates).get_template("k").render()

    assert [render(source) for source in ("{{ 1 + 1 }}", "{{ 1 + 1 }}", "{{ 1 + 2 }}")] == ["2", "2", "3"]
    assert compiled == ["{{ 1 + 1 }}", "{{ 1 + 2 }}"]


def test_an_entry_is_written_again_without_a_warning_while_another_process_reads_it(tmp_path, caplog):
    entries = disk_cache.DiskCache(tmp_path / "device")
    entries.write("key", b"code")
    (entry,) = entries.folder.iterdir()
    with entry.open("rb"):
        entries.write("key", b"code")
    assert (entries.read("key"), [*entries.folder.iterdir()], caplog.text) == (b"code", [entry], "")


def test_the_oldest_entries_make_room(tmp_path, monkeypatch):
    first_process = disk_cache.DiskCache(tmp_path / "device")
    first_process.write("old", bytes(1000))
    os.utime(next(first_process.folder.iterdir()), (0, 0))
    first_process.write("recent", bytes(1000))
    monkeypatch.setattr(disk_cache, "LIMIT_BYTES", 1500)
    second_process = disk_cache.DiskCache(tmp_path / "device")
    second_process.write("new", b"")
    assert [second_process.read(key) for key in ("old", "recent", "new")] == [None, bytes(1000), b""]


def test_a_driver_that_refuses_its_own_binaries_builds_from_source(options, monkeypatch):
    build = programs.driver.build
    monkeypatch.setattr(programs._compiler_of(open_device()), "_refuses_binaries", False)
    monkeypatch.setattr(
        programs.driver,
        "build",
        lambda context, code, flags: build(context, code if isinstance(code, str) else b"junk", flags),
    )
    for numbers in ([71], [72, 73]):
        assert stored_by(build_programs(open_device(), [*map(storing, numbers)], options)) == numbers
