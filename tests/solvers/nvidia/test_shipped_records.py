"""The H100's records and default configs. Plans are data, so this needs no GPU."""

from dataclasses import replace
from pathlib import Path

import pytest

import miopy
from miopy.bench import workload
from miopy.db import shipped
from miopy.db.records import PerfRecord
from miopy.kernels import render
from miopy.runtime import ptx
from miopy.search.candidates import trusted_candidate
from miopy.solvers import registry
from tests.helpers.support import disguised

H100 = miopy.Device("H100", "NVIDIA CUDA", "580.1", "gpu", 132, 1980, 1, 1024, 49152, 20 << 30, 80 << 30, True, sm=90)
LAYER = workload.load("resnet50", 32, "NHWC", dtype="float16")[2].problem


def test_every_record_still_fits_its_solver():
    lines = (Path(shipped.__file__).parent / "shipped" / "sm90-132.jsonl").read_text().splitlines()
    assert len(lines) > 200
    for record in map(PerfRecord.model_validate_json, lines):
        assert trusted_candidate(record.best, record.problem, H100), record
        assert shipped.best_known(record.problem, H100) == record.best


def test_a_record_serves_its_family_and_no_other():
    best = shipped.best_known(LAYER, H100)
    bfloat16 = dict.fromkeys(("dtype", "w_dtype", "out_dtype"), "bfloat16")
    assert best is not None
    assert shipped.best_known(LAYER.replace(**bfloat16, bias=True, activation="relu"), H100) == best
    assert shipped.best_known(LAYER.replace(padding=0), H100) is None


def test_fast_mode_takes_the_shipped_winner():
    handle, best = disguised(miopy.Handle(find_mode="fast"), **vars(H100)), shipped.best_known(LAYER, H100)
    explanation = miopy.explain(LAYER, handle=handle)
    assert (explanation.solver, explanation.config) == (best.solver, best.config)
    assert "shipped" in explanation.source


@pytest.mark.parametrize(
    ("layout", "epilogue", "is_shipped"),
    [("NHWC", {"residual": True}, True), ("NCHW", {"residual": True}, False), ("NHWC", {"activation": "gelu"}, False)],
)
def test_a_costly_epilogue_is_left_to_the_cost_model(layout, epilogue, is_shipped):
    handle = disguised(miopy.Handle(find_mode="fast"), **vars(H100))
    explanation = miopy.explain(workload.adjusted(LAYER, layout=layout, **epilogue), handle=handle)
    assert ("shipped" in explanation.source) == is_shipped


@pytest.mark.parametrize(("sm", "retargeted"), [(90, True), (80, False)])
def test_only_hopper_kernels_are_retargeted(sm, retargeted):
    solver, device = registry.solvers()["ImplicitGemmMma"], replace(H100, sm=sm)
    launch = solver.plan(LAYER, device, solver.default_config(LAYER, device)).launches[0]
    assert ptx.needs_sm_90a(render(launch, device).text) == retargeted


def test_retargeting_restores_the_instructions():
    text = b".target sm_90, x\nexit; //@before_90a\n//@90a wgmma.fence;\n\0\0"
    assert ptx.for_sm_90a(text) == b".target sm_90a, x\n\nwgmma.fence;\n\0"
