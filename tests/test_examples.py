"""The examples run, and reach what they promise."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import python

ROOT = Path(__file__).parent.parent


def output_of(example):
    finished = subprocess.run([sys.executable, ROOT / "examples" / example], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_demo():
    first, table, second = re.split(r"^\d\. .*$", output_of("demo.py"), flags=re.MULTILINE)[1:]
    assert "benchmarks=0" not in first
    assert all(name in table for name in ("Conv1x1Atomic", "Im2ColGemm", "SubUpSample", "DirectTiled"))
    assert "compiles=0, benchmarks=0, find_db_hits=1" in second


def test_train():
    pytest.importorskip("sklearn")
    assert float(re.search(r"([\d.]+)%", output_of("train.py"))[1]) > 95


def test_classify():
    for module in ("huggingface_hub", "safetensors", "skimage", "torch"):
        pytest.importorskip(module)
    output = output_of("classify.py")
    assert "cat" in output.splitlines()[1]
    assert float(output.split()[-1]) < 1e-3


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/architecture.md", "docs/find.md"])
def test_the_manuals_code_runs(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    finished = python("\n".join(blocks))
    assert finished.returncode == 0, finished.stderr
    assert "Warning" not in finished.stderr
