"""`miopy tune`: workloads, the report, and real Ray clusters on the loopback address."""

import contextlib
import ipaddress
import json
import os
import socket
import subprocess
import sys
import time
from html.parser import HTMLParser

import psutil
import pytest

import miopy
from miopy import cli
from miopy.cli import tune_jobs
from miopy.runtime import discovery
from miopy.search.tune.ray_session import LOCAL_VARIABLES
from miopy.solvers import registry
from tests.helpers.scaler import Scaler


def workload_in(folder, name="layers.jsonl", layers=2):
    lines = ({"x_shape": [1, 1, 64, 64 + layer], "w_shape": [1, 1, 1, 1], "count": 3} for layer in range(layers))
    (folder / name).write_text("\n".join(map(json.dumps, lines)))
    return folder / name


@pytest.fixture
def tune(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, with one cheap solver."""
    monkeypatch.setenv("MIOPY_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(registry, "solvers", lambda: {"Scaler": Scaler((1, 1600), manners=(0, 4))})

    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["miopy", "tune", *map(str, words)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        captured = capsys.readouterr()
        assert exited.value.code == status, captured.err
        return captured

    return run


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_a_workload_resumes_after_ctrl_c_and_its_report_is_whole(tune, tmp_path, monkeypatch):
    name, report = '<img src=x onerror="alert(1)">&amp;{{7*7}}.jsonl', tmp_path / "out.html"
    words = (workload_in(tmp_path, name), "--strategy", "exhaustive", "--report", report, "--json")
    real, widths = tune_jobs.run, []

    def interrupted_once(order, problem, *more):
        widths.append(problem.x_shape[-1])
        if len(widths) == 2:
            raise KeyboardInterrupt
        return real(order, problem, *more)

    monkeypatch.setattr(tune_jobs, "run", interrupted_once)
    assert "the same command resumes" in tune(*words, status=130).err
    layers = json.loads(tune(*words).out)
    assert widths == [64, 65, 65]
    assert [(each["trials"], each["ranking"][0]["config"]["reads"]) for each in layers] == [(4, 1), (4, 1)]
    assert not list(tmp_path.glob("home/tuning/workload-*"))

    page = Page(report.read_text())
    assert page.text.count(name) == 2
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all("src" not in given and given.get("href", "#")[0] == "#" for _, given in page.tags)
    charts = [given["aria-label"] for tag, given in page.tags if tag == "svg"]
    assert charts == ["Roofline", "The search's progress", "The search's progress"]
    # Each layer has a place under the roof, two trials that worked and two that did not.
    assert sum(tag == "circle" for tag, _ in page.tags) == 2 * 3
    assert sum(given.get("class") == "failed" for _, given in page.tags) == 2 * 2
    assert "manner=0 reads=1 size=64" in page.text


def test_a_layer_that_cannot_be_tuned_does_not_stop_the_others(tune, tmp_path):
    path = workload_in(tmp_path, layers=1)
    path.write_text('{"x_shape": [1, 1, 8, 8], "w_shape": [1, 1, 3, 3]}\n' + path.read_text())
    captured = tune(path, "--solver", "scaler", "--trials", 0, "--json", status=2)
    assert "w=1x1x3x3 was not tuned: solver Scaler does not apply" in captured.err
    assert [each["trials"] for each in json.loads(captured.out)] == [1]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--report", "missing/out.html"], 2, "--report"),
        (["--report", "."], 2, "--report"),
        (["--report", "layers.jsonl"], 2, "which is the workload"),
        (["--trials", "-1"], 2, "trials"),
        (["--budget", "nan"], 2, "seconds"),
        (["--strategy", "genetic"], 2, "annealing"),
        (["--solver", "Nobody"], 2, "Scaler"),
        (["--ray", "nonsense"], 2, "HOST:PORT"),
    ],
)
def test_bad_options_are_refused_before_any_work(tune, tmp_path, monkeypatch, words, status, message):
    monkeypatch.chdir(tmp_path)
    assert message in tune(workload_in(tmp_path), *words, status=status).err
    assert not list(tmp_path.glob("home/tuning"))


def test_a_cluster_that_does_not_answer_is_a_quick_error(tune, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert "no Ray cluster answers" in tune(workload_in(tmp_path), "--ray", address, status=1).err


def test_ray_is_named_when_it_is_missing(tune, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "miopy[ray]" in tune(workload_in(tmp_path), "--ray", "local", status=1).err


# Two nodes with homes of their own. The second is on the device that the last argument names.
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster
from miopy.search.tune.ray_session import without_dashboard

cluster = Cluster()
for name, more in (("first", {}), ("second", {"MIOPY_DEVICE": sys.argv[2]})):
    os.environ.update(more, MIOPY_HOME=os.path.join(sys.argv[1], name))
    with without_dashboard():
        cluster.add_node(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# These tests are about the cluster, so they compile little.
ONE_SOLVER = ("--solver", "DirectGeneral")
SPARSE = {"x_shape": [1, 4, 16, 16], "w_shape": [4, 4, 2, 2], "stride": 2, "direction": "backward_weights"}


@contextlib.contextmanager
def running(*words, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, words)], env=environment, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def family(process):
    """Its descendants, with their command lines."""
    found = {}
    for each in psutil.Process(process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found[each] = " ".join(each.cmdline())
    return found


def busy_ray_workers(process):
    """Those that have tuning workers of their own just now."""
    parents = set()
    for each, line in family(process).items():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "miopy.search.measure.workers" in line:
                parents.add(each.parent())
    return parents & family(process).keys()


def test_a_cluster_retries_a_killed_workers_job_and_merges_by_device(tmp_path, handle):
    pytest.importorskip("ray")
    path, home = tmp_path / "layers.jsonl", tmp_path / "home"
    path.write_text(json.dumps(SPARSE))
    # Another driver makes another device, where there is one.
    platforms = [discovery.describe(each).platform for each in discovery.devices()]
    other = next((each for each in platforms if each != handle.device.platform), handle.device.platform)
    with running("-c", CLUSTER, tmp_path, other, **LOCAL_VARIABLES) as cluster:
        address = next((line.split()[1] for line in cluster.stdout if line.startswith("address")), None)
        assert address, cluster.stderr.read()
        words = (path, *ONE_SOLVER, "--trials", 1, "--ray", address, "--json", "--report", tmp_path / "r.html")
        with running("-m", "miopy", "tune", *words, MIOPY_HOME=home, **LOCAL_VARIABLES) as command:
            killed, most_at_once = None, 0
            while command.poll() is None:
                busy = busy_ray_workers(cluster)
                most_at_once = max(most_at_once, len(busy))
                if busy and not killed and list(tmp_path.glob("*/kernels/*")):
                    (killed := busy.pop()).kill()
                time.sleep(0.2)
            printed, told = command.stdout.read(), command.stderr.read()
    assert command.returncode == 0, told
    assert "lost a worker" in told
    assert most_at_once == 1  # The two nodes share one machine.
    kinds = {each["device"]["platform"] for each in json.loads(printed)}
    assert kinds == {handle.device.platform, other}
    assert len(list(home.glob("find-db/*"))) == len(list(home.glob("perf-db/*"))) == len(kinds)
    assert (tmp_path / "r.html").read_text().count("<h2>") == len(kinds)
    here = miopy.Handle(home=home, find_mode="frozen")
    assert "tuned" in miopy.explain(miopy.ConvProblem(**SPARSE), handle=here).source


def test_a_local_cluster_keeps_to_this_machine_and_leaves_nothing_running(tmp_path):
    pytest.importorskip("ray")
    path, seen, addresses = tmp_path / "layers.jsonl", {}, set()
    path.write_text(json.dumps(SPARSE))
    with running("-m", "miopy", "tune", path, *ONE_SOLVER, "--trials", 0, "--ray", "local", "--json") as command:
        while command.poll() is None:
            seen |= (now := family(command))
            for each in now:
                with contextlib.suppress(psutil.Error):
                    addresses |= {end.ip for link in each.net_connections() for end in (link.laddr, link.raddr) if end}
            time.sleep(0.5)
        assert command.returncode == 0, command.stderr.read()
        (layer,) = json.loads(command.stdout.read())
    assert layer["ranking"]
    assert any("raylet" in line for line in seen.values())
    # That is the process which would look for a cloud's metadata.
    assert not any("dashboard/dashboard.py" in line for line in seen.values())
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
    _, alive = psutil.wait_procs(list(seen), timeout=10)
    assert not [seen[each] for each in alive if each.status() != psutil.STATUS_ZOMBIE]
