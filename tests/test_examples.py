"""The examples run, and reach what they promise."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest

import miopy
from tests.helpers import ROOT
from tests.helpers.support import check_solver, make_problem, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
OPTIONAL = {"onnx", "ray", "scipy", "torch"}


def output_of(example):
    finished = subprocess.run([sys.executable, ROOT / "examples" / example], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture
def untimed(monkeypatch):
    """Racing every solver for each layer would take most of the time, and other examples do that."""
    monkeypatch.setenv("MIOPY_FIND_MODE", "fast")


def test_demo():
    first, table, second = re.split(r"^\d\. .*$", output_of("demo.py"), flags=re.MULTILINE)[1:]
    assert "benchmarks=0" not in first
    assert all(name in table for name in ("Conv1x1Atomic", "Im2ColGemm", "SubUpSample", "DirectTiled"))
    assert "compiles=0, benchmarks=0, find_db_hits=1" in second


def test_train(untimed):
    pytest.importorskip("sklearn")
    assert float(re.search(r"([\d.]+)%", output_of("train.py"))[1]) > 95


def test_classify(untimed):
    for module in ("huggingface_hub", "safetensors", "skimage", "torch"):
        pytest.importorskip(module)
    output = output_of("classify.py")
    assert "cat" in output.splitlines()[1]
    assert float(output.split()[-1]) < 1e-3


def test_filter_photo(tmp_path, monkeypatch):
    skimage = pytest.importorskip("skimage")
    monkeypatch.chdir(tmp_path)
    output_of("filter_photo.py")
    before, blurred, sharpened, _ = np.hsplit(skimage.io.imread("before_and_after.png").astype(float), 4)
    np.testing.assert_array_equal(before, skimage.data.astronaut())
    assert np.diff(blurred, axis=1).std() < np.diff(before, axis=1).std() < np.diff(sharpened, axis=1).std()


def test_custom_solver_is_ranked():
    ranked = re.findall(r"^\d+\. (\w+)", output_of("custom_solver.py"), re.MULTILINE)
    assert {"FilterBlocks", "DirectGeneral"} <= set(ranked)


def test_custom_solver_is_right_on_an_awkward_shape(handle):
    solver = runpy.run_path(ROOT / "examples" / "custom_solver.py")["FilterBlocks"]()
    problem = make_problem((3, 5, 11, 9), (12, 5, 4, 3), stride=(3, 2), padding=[(2, 1), (0, 3)])
    assert solver.why_not(problem, handle.device) is None
    check_solver(handle, problem, solver)


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda page: page.name)
def test_the_manuals_code_runs(page, tmp_path, monkeypatch):
    code = python_in(page)
    for module in set(re.findall(r"^(?:import|from) (?:miopy\.)?(\w+)", code, re.MULTILINE)) & OPTIONAL:
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    finished = python(code)
    assert finished.returncode == 0, finished.stderr
    assert "Warning" not in finished.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!\w+:)([^)#\s]+)[^)]*\)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in miopy.__all__ if not re.search(rf"`(miopy\.)?{name}\b", page)] == []
