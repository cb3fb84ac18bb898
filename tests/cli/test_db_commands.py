"""`miopy db`, as a user drives it."""

import functools
import json
import os

import numpy as np
import pytest

import miopy
from miopy.cli import output
from miopy.search import maintenance
from tests.helpers.support import python
from tests.helpers.toys import Toy, chosen, scale, signal

SIGNAL = ["--x", "1,1,64", "--w", "1,1,1"]


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MIOPY_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def db(home, miopy_command):
    return functools.partial(miopy_command, "db")


@pytest.fixture
def found(only, handles, home, tmp_path):
    """A home with one complete ranking, in which Quick leads."""
    only(Toy("Quick", (1, 2)), Toy("Slow", (200, 2)), Toy("Wrong", error=1))
    with pytest.MonkeyPatch.context() as patch, pytest.warns(miopy.MiopyWarning):
        patch.setenv("MIOPY_HOME", str(tmp_path.parent / "db-kernels"))
        handle = miopy.Handle()
        handle._database.folder.path = home
        miopy.find(signal(), handle=handle)


def contents(home):
    return {path: path.read_bytes() for path in home.glob("*-db/*/*/*")}


def edited_export(db, path, change):
    export = json.loads(db("export"))
    change(export["records"][0])
    path.write_text(json.dumps(export))
    return path


def test_an_empty_home(db, home):
    assert db("path").strip() == str(home)
    assert db("path", "--kernels").strip() == db("path", "--json")["kernels"] == str(home / "kernels")
    assert "no records" in db("list")
    assert db("list", "--json") == db("show", "--json") == json.loads(db("export"))["records"] == []
    assert "no record of" in db("show", *SIGNAL, status=1)
    assert "Removed 0" in db("prune")
    assert not home.exists()


def test_list_and_show(db, found):
    (entry,) = db("list", "--json")
    assert (entry["solver"], entry["standing"], entry["problem"]["x_shape"]) == ("Quick", "current", [1, 1, 64])
    assert all(word in db("list") for word in (entry["id"], "x=1x1x64", "complete ranking", "Quick"))
    assert db("show", entry["id"], "--json") == db("show", *SIGNAL, "--json") == [entry]
    assert db("list", "--device", entry["device"]["name"], "--json") == [entry]
    assert all(word in db("show", entry["id"][:6]) for word in ("delay=200", "left out: its result is wrong"))
    assert "0 problems have the ID" in db("show", "0000000", status=2)


def test_pin(db, found):
    assert "Slow delay=200" in db("pin", db("list", "--json")[0]["id"], "--solver", "slow")
    assert chosen(miopy.Handle()) == ("Slow", 200)
    db("pin", *SIGNAL, "--solver", "Slow", "--config", "delay=2")
    for words, complaint in (
        (["--solver", "Nobody"], "must be one of"),
        (["Slow"], "the solver by --solver"),
        (["--solver", "Wrong"], "its result is wrong"),
        (["--solver", "Slow", "--config", "delay=3"], "delay: 2, 200"),
        (["--config", "delay=1);evil("], "whole numbers"),
    ):
        assert complaint in db("pin", *SIGNAL, *words, status=2)
    assert chosen(miopy.Handle()) == ("Slow", 2)
    assert "Unpinned" in db("pin", *SIGNAL, "--remove")
    assert "no such pin" in db("pin", *SIGNAL, "--remove", status=1)
    assert chosen(miopy.Handle()) == ("Quick", 1)
    assert "Quick delay=1" in db("pin", *SIGNAL)


def test_import_keeps_the_faster_record_and_a_pin_outranks_it(db, found, tmp_path):
    def timed(time_ms):
        return lambda record: record["ranking"][-1].update(time_ms=time_ms, config={"delay": 2})

    slower, faster = (edited_export(db, tmp_path / f"{time}.json", timed(time)) for time in (1e6, 1e-6))
    assert db("import", slower, "--json")["kept"] == 1
    assert chosen(miopy.Handle()) == ("Quick", 1)
    assert db("import", faster, "--json")["improved"] == 1
    assert chosen(miopy.Handle()) == ("Slow", 2)
    db("pin", *SIGNAL, "--solver", "Quick")
    db("import", faster, slower)
    assert chosen(miopy.Handle()) == ("Quick", 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_survives_an_editor(db, found, tmp_path, encoding):
    (tmp_path / "saved.json").write_text(json.dumps(json.loads(db("export")), indent=4), encoding, newline="\r\n")
    assert db("import", tmp_path / "saved.json", "--json")["kept"] == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record["ranking"][0].update(solver="../../evil"),
        lambda record: record["ranking"][0]["config"].update(delay="1; evil()"),
        lambda record: record["ranking"][0]["config"].update(delay=1.5),
        lambda record: record["ranking"][0].update(time_ms=float("nan")),
        lambda record: record["ranking"][0].update(time_ms=-1),
        lambda record: record["problem"].update(activation="relu); evil("),
        lambda record: record["problem"].update(x_shape=[1, 1, 10**400]),
        lambda record: record["problem"].update(evil=1),
        lambda record: record.update(problem=[]),
        lambda record: record.update(workspace_limit="/../../evil"),
        lambda record: record.update(kind="../evil"),
        lambda record: record.pop("device"),
    ],
)
def test_one_bad_record_refuses_the_whole_import(db, found, home, tmp_path, change):
    before, export = contents(home), json.loads(db("export"))
    (good,) = export["records"]
    change(bad := json.loads(json.dumps(good)))
    (tmp_path / "bad.json").write_text(json.dumps(export | {"records": [good | {"driver": "new"}, bad]}))
    assert "record 2" in db("import", tmp_path / "bad.json", status=2)
    assert contents(home) == before


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\xff\xfe\0", b"[" * 10**5, b'{"format": 1, "records": [', b'{"format": 1, "records": 3}']
)
def test_a_file_that_is_no_export_is_refused(db, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert "not an export" in db("import", tmp_path / "file", status=2)


def test_files_that_cannot_be_used_are_clear_errors(db, found, tmp_path, monkeypatch):
    assert "cannot read" in db("import", tmp_path / "absent", status=2)
    assert "cannot write" in db("export", tmp_path, status=2)
    db("export", tmp_path / "export.json")
    monkeypatch.setenv("MIOPY_HOME", str(tmp_path / "export.json"))
    with pytest.warns(miopy.MiopyWarning):
        assert "could not be changed" in db("import", tmp_path / "export.json", status=1)


@pytest.mark.parametrize(
    "change",
    [{"config": {"delay": 7}}, {"config": {"delay": 1, "X\nevil()": 1}}, {"version": 9}, {"workspace_bytes": 1}],
)
def test_a_faster_line_that_does_not_fit_its_solver_displaces_nothing(db, found, tmp_path, change):
    def edit(record):
        record["ranking"] = [record["ranking"][0] | {"time_ms": 0} | change]

    before = miopy.find(signal(), handle=miopy.Handle())
    db("import", edited_export(db, tmp_path / "unfit.json", edit))
    assert miopy.find(signal(), handle=miopy.Handle(find_mode="frozen")) == before


def test_imported_text_reaches_no_path_and_no_terminal(db, found, home, tmp_path):
    text = "../../../evil\0\x1b[2J[red]"

    def edit(record):
        record.update(driver=text, device=record["device"] | dict.fromkeys(("name", "platform", "launcher"), text))
        record["rejected"][0]["reason"] = text

    assert "device that this machine lacks" in db("import", edited_export(db, tmp_path / "odd.json", edit))
    assert len(contents(home)) == 2
    assert {path.name for path in tmp_path.iterdir()} == {"home", "odd.json"}
    assert "evil  [2J[red]" in db("show")
    assert "\x1b" not in db("show") + db("list")


def test_newer_formats_are_left_alone(db, found, home, tmp_path):
    newer = edited_export(db, tmp_path / "mixed.json", lambda record: record.update(format=2, ranking="new"))
    assert db("import", newer, "--json")["newer_format"] == 1
    newer.write_text('{"format": 2}')
    assert "upgrade" in db("import", newer, status=2)
    (path,) = contents(home)
    path.write_text('{"format": 2}')
    assert "newer format" in db("list")
    db("prune", "--stale")
    assert path.read_text() == '{"format": 2}'


def test_prune_spares_what_was_tuned_or_pinned(db, found, home, tmp_path):
    for driver, tuned in (("old", False), ("older", True), ("oldest", False)):
        changes = {"driver": driver, "tuned": tuned}
        db("import", edited_export(db, tmp_path / "old.json", lambda record, changes=changes: record.update(changes)))
    db("pin", *SIGNAL)
    scale(miopy.Handle())
    (damaged,) = (path for path, content in contents(home).items() if b"oldest" in content)
    damaged.write_text("{")
    abandoned, fresh = (damaged.with_name(f".{digit * 32}.tmp") for digit in "01")
    for path in (abandoned, fresh):
        path.touch()
    os.utime(abandoned, (0, 0))
    assert db("prune", "--stale", "--max-mib", 0, "--dry-run", "--json")["record_files"] == 3

    assert db("prune", "--json")["kernel_files"] == 0
    assert [path.exists() for path in (damaged, abandoned, fresh)] == [False, False, True]
    assert len(db("list", "--json")) == 4
    db("prune", "--stale", "--max-mib", 0)
    kept = sorted((each["kind"], each["standing"], each.get("tuned")) for each in db("list", "--json"))
    assert kept == [("find", "current", False), ("find", "other driver", True), ("pin", "current", None)]
    assert not list(home.glob("kernels/*"))


def test_compile_builds_for_a_named_problem_and_says_if_kernels_cannot_be_kept(db, only, monkeypatch):
    only(Toy("Quick"))
    assert [db("compile", *SIGNAL, "--json")["compiles"] for _ in range(2)] == [1, 0]
    scale(handle := miopy.Handle(find_mode="fast"))
    assert handle.stats.compiles == 0
    monkeypatch.setenv("MIOPY_CACHE_MIB", "0")
    assert "could not be kept" in db("compile", *SIGNAL, "--batch", 2, status=1)


def test_compile_fails_and_says_why_if_it_readies_nothing(db, found, home, tmp_path, monkeypatch):
    export = db("export")
    for place, (change, reason) in enumerate(
        [
            (lambda record: record["device"].update(name="Elsewhere"), "for Elsewhere ("),
            (lambda record: record.update(driver="0.1"), "another driver, 0.1 and not"),
            (lambda record: record.update(ranking=[record["ranking"][0] | {"version": 9}]), "no longer fitting"),
        ]
    ):
        change((edited := json.loads(export))["records"][0])
        (tmp_path / "edited.json").write_text(json.dumps(edited))
        monkeypatch.setenv("MIOPY_HOME", str(tmp_path / str(place)))
        assert "holds no records" in db("compile", status=1)
        assert "none of them serves this machine" in db("import", tmp_path / "edited.json")
        assert reason in db("compile", status=1)


@pytest.mark.parametrize("words", [("db", "import"), ("find",)])
def test_a_closed_stdin_is_one_line(miopy_command, monkeypatch, words):
    monkeypatch.setattr("sys.stdin", None)
    assert miopy_command(*words, "-", status=2).count("\n") == 1


def test_importing_an_empty_export_fails(db, tmp_path):
    db("export", tmp_path / "empty.json")
    assert "there are no records in" in db("import", tmp_path / "empty.json", status=1)


def test_records_of_another_core_count_are_compiled_and_unpinned(db, found, handle, tmp_path, monkeypatch):
    if not handle.device.is_cpu:
        pytest.skip("a GPU of another size is another device")
    db("pin", *SIGNAL, "--solver", "Slow")
    export = json.loads(db("export"))
    for record in export["records"]:
        record["device"]["compute_units"] += 5
    (tmp_path / "other.json").write_text(json.dumps(export))
    monkeypatch.setenv("MIOPY_HOME", str(tmp_path / "container"))
    assert "note" not in db("import", tmp_path / "other.json")
    assert [each["standing"] for each in db("list", "--json")] == ["current"] * 2
    assert chosen(miopy.Handle(find_mode="frozen")) == ("Slow", 200)
    db("pin", *SIGNAL, "--remove")
    assert db("compile", "--json") == {"problems": 1, "compiles": 1}
    scale(later := miopy.Handle(find_mode="frozen"))
    assert (later.stats.compiles, later.stats.benchmarks) == (0, 0)


def test_many_records_are_skimmed_and_compile_mends_what_that_let_through(db, found, tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "MOST_PLANNED_RECORDS", 0)
    monkeypatch.setattr(output, "_MOST_WRAPPED_ROWS", 0)
    illegal = edited_export(db, tmp_path / "a.json", lambda record: record["ranking"][0].update(config={"delay": 7}))
    resized = edited_export(db, tmp_path / "b.json", lambda record: record["ranking"][0].update(workspace_bytes=1))
    for file in (illegal, resized):
        monkeypatch.setenv("MIOPY_HOME", str(tmp_path / file.stem))
        db("import", file)
        assert all(word in db("list") for word in ("Standing", "x=1x1x64", "current", "checks in full"))
        db("compile")
        assert chosen(miopy.Handle(find_mode="frozen")) == ("Slow", 200)


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs a device that is always full")
@pytest.mark.parametrize(("words", "unbuffered"), [("db export", "1"), ("db path", ""), ("--help", "")])
def test_a_failed_write_to_stdout_is_one_line(home, words, unbuffered):
    code = "import os, miopy.cli; os.dup2(os.open('/dev/full', os.O_WRONLY), 1); miopy.cli.main()"
    finished = python(code, *words.split(), PYTHONUNBUFFERED=unbuffered)
    assert finished.returncode == 1
    assert finished.stderr == "miopy: cannot write to standard output (No space left on device)\n"


APPLICATION = """
    import json, sys, numpy as np, miopy
    w = np.ones((4, 4, 3), np.float32)
    layer = miopy.Convolution(w)
    layer.prepare((2, 4, 20))
    assert (layer(np.ones((2, 4, 20), np.float32)) == 12).all()
    for width in map(int, sys.argv[1:]):
        assert (miopy.convolution_forward(np.ones((2, 4, width), np.float32), w) == 12).all()
    stats = miopy.default_handle().stats
    print(json.dumps([stats.benchmarks, stats.compiles]))
"""


def test_deployment_with_an_export(db, home, tmp_path, monkeypatch):
    def application(*widths, **environment):
        finished = python(APPLICATION, *widths, **environment)
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout)

    assert np.all(application(30, 31, 32))
    db("export", tmp_path / "export.json")
    monkeypatch.setenv("MIOPY_HOME", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("MIOPY_FIND_MODE", "frozen")
    db("import", tmp_path / "export.json")
    assert db("compile", "--json")["problems"] >= 2
    assert application(30) == application(30, 31, 32, MIOPY_FIND_MODE="hybrid") == [0, 0]
