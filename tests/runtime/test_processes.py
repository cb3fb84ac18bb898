"""Real processes: reuse, forks, and homes or drivers that do not work."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor, wait

import pyopencl as cl
import pytest

import miopy
from miopy.db.database import Database
from miopy.db.folder import Folder
from miopy.errors import BuildError
from miopy.kernels import Source
from miopy.runtime import discovery, pocl_cache
from miopy.runtime.opencl import OpenCLRuntime
from tests.helpers import ROOT
from tests.helpers.support import python

CONVOLVE = """
    import dataclasses, json, numpy as np, miopy
    y = miopy.convolution_forward(np.ones((1, 3, 8, 8), np.float32), np.ones((4, 3, 3, 3), np.float32))
    assert (y == 27).all()
    print(json.dumps(dataclasses.asdict(miopy.default_handle().stats)))
"""


def stats_of(finished):
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def test_a_second_process_neither_benchmarks_nor_compiles(tmp_path):
    first, second = (stats_of(python(CONVOLVE, MIOPY_HOME=tmp_path)) for _ in range(2))
    assert first["benchmarks"] > 0
    assert first["compiles"] > 0
    assert (second["benchmarks"], second["compiles"], second["find_db_hits"]) == (0, 0, 1)


def test_without_miopy_home_platformdirs_decides(tmp_path):
    stats_of(python(CONVOLVE, MIOPY_HOME="", XDG_DATA_HOME=tmp_path / "data", XDG_CACHE_HOME=tmp_path / "cache"))
    assert list(tmp_path.glob("data/miopy/find-db/*/*/*.json"))
    assert list(tmp_path.glob("cache/miopy/kernels/*.bin"))


def test_processes_that_start_together_share_one_home(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        for finished in pool.map(lambda _: python(CONVOLVE, MIOPY_HOME=tmp_path), range(4)):
            stats_of(finished)
            assert "Warning" not in finished.stderr
    assert stats_of(python(CONVOLVE, MIOPY_HOME=tmp_path))["benchmarks"] == 0


def test_a_home_that_cannot_be_written_gives_one_warning(tmp_path):
    blocked = tmp_path / "file"
    blocked.touch()
    finished = python(CONVOLVE, MIOPY_HOME="", HOME=blocked, XDG_DATA_HOME=blocked, XDG_CACHE_HOME=blocked)
    assert stats_of(finished)["benchmarks"] > 0
    assert finished.stderr.count("Warning: ") == 1
    assert "MIOPY_HOME" in finished.stderr


def test_a_forked_child_gets_a_clear_error():
    code = """
        import os, numpy as np, miopy
        ones = np.ones(3, np.float32)
        miopy.convolution_forward(ones, ones)
        if os.fork() == 0:
            try:
                miopy.convolution_forward(ones, ones)
            except miopy.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "spawn" in python(code).stdout


def test_importing_opens_no_device():
    code = """
        import pyopencl
        pyopencl.get_platforms = None
        import sys, miopy
        assert "torch" not in sys.modules
    """
    assert python(code).returncode == 0


def test_with_no_device_the_error_gives_the_command(monkeypatch):
    monkeypatch.setattr("pyopencl.get_platforms", list)
    with pytest.raises(miopy.DeviceError, match="pip install intel-opencl-rt"):
        miopy.Handle()


def test_a_driver_that_cannot_build_is_passed_over(handle, fresh, monkeypatch):
    build, attempts = OpenCLRuntime.build, []

    def failing_once(runtime, source):
        attempts.append(source)
        if len(attempts) == 1:
            raise miopy.BuildError("unknown target CPU")
        return build(runtime, source)

    monkeypatch.setattr(OpenCLRuntime, "build", failing_once)
    monkeypatch.setattr(discovery, "matching", lambda wanted: [handle.queue.device] * 2)
    assert fresh().device == handle.device
    assert len(attempts) == 2


FIND_FOR_EVER = """
    import itertools, sys, miopy
    from tests.helpers import toys
    from miopy.solvers import registry
    registry.solvers().clear()
    miopy.register_solver(toys.Toy("Quick"))
    # One kernel for every problem, so that the time goes into writing records.
    plan = toys.Toy.plan
    toys.Toy.plan = lambda *arguments: plan(*arguments).with_run_time_sizes()
    for width in itertools.count(int(sys.argv[1]), 4):
        miopy.find(toys.signal(width))
        miopy.find(toys.signal(2), force=True)
        print(width, flush=True)
"""
# Dies by SIGKILL with half of a record written.
KILLED_MID_WRITE = """
    import os, pathlib, signal
    write = pathlib.Path.write_bytes
    def half(path, content):
        if b'"ranking"' not in content or b"  2\\n" not in content:
            return write(path, content)
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    pathlib.Path.write_bytes = half
"""


def test_writers_are_killed_and_no_finished_record_is_lost(tmp_path):
    def start(code, first):
        paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        variables = os.environ | {"MIOPY_HOME": str(tmp_path), "PYTHONPATH": paths}
        command = [sys.executable, "-c", textwrap.dedent(code), str(first)]
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    writers = [start(FIND_FOR_EVER, first) for first in (100, 101, 102)]
    try:
        finished = [writer.stdout.readline() for writer in writers for _ in range(10)]
        writers.append(start(KILLED_MID_WRITE + FIND_FOR_EVER, 103))
        writers[-1].wait(120)
    finally:
        for writer in writers:
            writer.kill()
    for writer in writers:
        finished += writer.stdout.readlines()
        assert (writer.communicate()[1], writer.returncode) == ("", -signal.SIGKILL)
    assert list(tmp_path.glob("find-db/*/*/.*.tmp"))
    database = Database(Folder(tmp_path))
    widths = {record.problem.x_shape[-1] for record in database.records()}
    assert {2, 103, *map(int, finished)} <= widths
    assert len(widths) == len(database.files())


def test_eight_processes_build_the_same_kernel_at_once_on_pocl(tmp_path):
    if not any(discovery.describe(device).driver_family == "PoCL" for device in discovery.devices()):
        pytest.skip("needs PoCL")
    code = """
        import pathlib, sys, time, numpy as np, miopy
        gate = pathlib.Path(sys.argv[1])
        (gate / f"ready{sys.argv[2]}").touch()
        while len(list(gate.glob("ready*"))) < 8:
            time.sleep(0.05)
        assert miopy.convolution_forward(np.ones(3), np.ones(3), solver="DirectGeneral") == 3
    """
    variables = {"MIOPY_DEVICE": "pocl", "MIOPY_HOME": tmp_path / "home", "POCL_CACHE_DIR": tmp_path / "pocl"}
    with ThreadPoolExecutor(8) as pool:
        for finished in pool.map(lambda place: python(code, tmp_path, place, timeout=400, **variables), range(8)):
            assert finished.returncode == 0, finished.stderr


def test_pocl_builds_a_kernel_only_in_its_turn(monkeypatch, tmp_path):
    device = next((each for each in discovery.devices() if discovery.describe(each).driver_family == "PoCL"), None)
    if device is None:
        pytest.skip("needs PoCL")
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path))
    runtime = OpenCLRuntime(cl.Context([device]), device)
    source = Source("idle", "kernel void idle(global int *x) {}")
    _, binary = runtime.compile(source)
    with ThreadPoolExecutor(2) as pool:
        with pocl_cache.turn_for(source.text):
            waiting = [pool.submit(runtime.compile, source), pool.submit(runtime.load, source, binary)]
            assert not wait(waiting, timeout=1).done
        assert all(each.result(timeout=100) for each in waiting)


def test_a_build_that_fails_once_is_tried_again(monkeypatch):
    device = discovery.devices()[0]
    runtime = OpenCLRuntime(cl.Context([device]), device)
    build, failures = runtime._built, [BuildError("no log")]

    def fail_once(program, source):
        if failures:
            raise failures.pop()
        return build(program, source)

    monkeypatch.setattr(runtime, "_built", fail_once)
    program, _ = runtime.compile(Source("idle", "kernel void idle(global int *x) {}"))
    assert not failures
    assert program.kernel_names == "idle"


def test_a_missing_home_is_made(tmp_path):
    finished = python(CONVOLVE, MIOPY_HOME=tmp_path / "a" / "b", MIOPY_FIND_MODE="fast")
    assert stats_of(finished)["compiles"] > 0
    assert "Warning" not in finished.stderr
    assert list(tmp_path.glob("a/b/kernels/*.bin"))


# Root may write anywhere, until it gives up its capabilities.
AS_A_PLAIN_USER = """
    import ctypes
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's capabilities")
def test_a_read_only_home_gives_one_warning(tmp_path):
    tmp_path.chmod(0o555)
    folders = dict.fromkeys(("MIOPY_HOME", "HOME", "XDG_CACHE_HOME"), tmp_path)
    finished = python(AS_A_PLAIN_USER + CONVOLVE, **folders)
    assert stats_of(finished)["benchmarks"] > 0
    assert finished.stderr.count("Warning: ") == 1
    assert not list(tmp_path.iterdir())


def test_a_full_home_gives_one_warning_and_keeps_no_half_file(tmp_path, handle):
    if handle.device.driver_family == "PoCL":
        pytest.skip("the limit would also hit PoCL's temporary files")
    limited = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))"
    finished = python(limited + CONVOLVE, MIOPY_HOME=tmp_path, PYTHONDONTWRITEBYTECODE=1)
    assert stats_of(finished)["benchmarks"] > 0
    assert finished.stderr.count("Warning: ") == 1
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.skipif(sys.platform != "linux", reason="the cache folder follows XDG")
def test_pocls_cache_is_trimmed_where_it_is_ours_and_nobody_else_uses_it(tmp_path):
    folder = tmp_path / "miopy" / "pocl"

    def fill():
        for age in range(1100):
            (program := folder / "AB" / str(age)).mkdir(parents=True, exist_ok=True)
            os.utime(program, (5000 - age, 5000 - age))

    fill()
    other = "import miopy; print(flush=True); input()"
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    variables.pop("POCL_CACHE_DIR", None)
    with subprocess.Popen(
        [sys.executable, "-c", other], env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        assert {int(path.name) for path in folder.glob("AB/*")} == set(range(768))
        fill()
        pocl_cache.join(folder)
        process.communicate(b"\n")
    assert len(list(folder.glob("AB/*"))) == 1100
