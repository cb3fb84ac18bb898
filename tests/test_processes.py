"""Real processes: reuse, forks, and homes or drivers that do not work."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python

import miopy
from miopy.runtime import discovery
from miopy.runtime.opencl import OpenCLRuntime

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
