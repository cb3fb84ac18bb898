import compileall
import json
import os
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

import miopy
from miopy import cli
from tests.helpers.kinds import placed  # noqa: F401  (A fixture.)
from tests.helpers.support import disguised
from tests.helpers.toys import handles, only  # noqa: F401  (Fixtures.)

# Each example compiles kernels, so examples are few, fixed, and not shrunk. More: MIOPY_TEST_EXAMPLES=1000.
settings.register_profile(
    "miopy",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("MIOPY_TEST_EXAMPLES", "12")),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("miopy")

_AS_GPU = {"kind": "gpu", "vector_width": 1, "compute_units": 8}


def pytest_configure(config):
    os.environ.pop("MIOPY_FIND_MODE", None)
    os.environ["MIOPY_WORKERS"] = "0"  # Or the kernel that a test runs would depend on the time.
    if not hasattr(config, "workerinput"):  # Workers inherit the folder, and so share compiled kernels.
        # Under PYTHONDONTWRITEBYTECODE, each of the many processes that tests start would compile the package again.
        compileall.compile_dir(Path(miopy.__file__).parent, quiet=2)
        home = tempfile.TemporaryDirectory(prefix="miopy-tests-")
        config.add_cleanup(home.cleanup)
        os.environ["MIOPY_HOME"] = home.name
        if kept := os.environ.get("MIOPY_TEST_HOME"):  # Only its compiled kernels: records would steer the tests.
            Path(kept, "kernels").mkdir(parents=True, exist_ok=True)
            Path(home.name, "kernels").symlink_to(Path(kept, "kernels").absolute())


@pytest.fixture(autouse=True)
def no_solver_is_left_out():
    """Find passes over a wrong kernel with a warning, which must not pass for success here."""
    with warnings.catch_warnings(action="error", category=miopy.MiopyWarning):
        yield


@pytest.fixture(autouse=True)
def fewer_gpu_kernels_on_pocl(request, handle):
    """PoCL compiles slowly. It runs all the CPU's kernels, and a fixed third of the cases meant for a GPU."""
    values = getattr(request.node, "callspec", None)
    is_for_gpu = "as_hopper" in request.fixturenames or (values and values.params.get("target") == "as_gpu")
    if is_for_gpu and values and handle.device.driver_family == "PoCL" and zlib.crc32(request.node.name.encode()) % 3:
        pytest.skip("left out on PoCL to save time; other drivers run it")


@pytest.fixture(scope="session")
def handle():
    return miopy.Handle(find_mode="fast")


@pytest.fixture(scope="session")
def as_gpu(handle):
    """A handle that runs the portable GPU kernels, on whatever device there is."""
    if not handle.device.is_cpu:
        return handle
    return disguised(miopy.Handle(find_mode="fast"), **_AS_GPU, local_bytes=min(handle.device.local_bytes, 49152))


@pytest.fixture(scope="session")
def as_hopper(handle):
    """A handle that runs the tensor-core kernels: on the real instructions, or else on their stand-ins."""
    if handle.device.sm >= 80:
        return handle
    room = min(handle.device.local_bytes - 16384, 200 * 1024)
    return disguised(miopy.Handle(find_mode="fast"), **_AS_GPU, local_bytes=room, emulated_sm=90)


@pytest.fixture(scope="session", params=["native", "as_gpu"])
def target(request, handle):
    if request.param == "as_gpu" and not handle.device.is_cpu:
        pytest.skip("the device is a GPU, so the native run covers this")
    return request.getfixturevalue("as_gpu") if request.param == "as_gpu" else handle


@pytest.fixture
def fresh(tmp_path):
    """Makes handles on one empty home."""
    return lambda **settings: miopy.Handle(home=tmp_path / "home", **settings)


@pytest.fixture
def miopy_command(monkeypatch, capsys):
    """Runs the `miopy` command in this process, and gives what it printed."""
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # The command replaces it.

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["miopy", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        captured = capsys.readouterr()
        assert exited.value.code == status, captured.err
        return json.loads(captured.out) if "--json" in words else captured.out + captured.err

    return run
