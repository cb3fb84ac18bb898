from tools import table

LABEL = "patch_embedding, batch 2, bfloat16 NHWC, backward-data"


def test_a_row_adds_up_its_layers_unless_one_is_missing_or_wrong():
    layers = table.layers_of(LABEL)
    assert {(each.problem.x_shape[0], each.problem.dtype, each.problem.direction) for each in layers} == {
        (2, "bfloat16", "backward_data")
    }
    timing = {"seconds": 1e-3, "error": 0.0, "workspace_bytes": 0}
    measured = {each.problem: {"timings": [timing], "peer_seconds": 3e-3} for each in layers}
    measured[layers[0].problem]["peer_seconds"] = 5e-4
    assert table.row_of(LABEL, measured) == f"| {LABEL} | 4,000 | 9,500 | **2.38** | 1 of 4 | 0.00 |"
    measured[layers[0].problem]["timings"] = [timing | {"error": float("inf")}]
    assert table.row_of(LABEL, measured) is None
    del measured[layers[0].problem]
    assert table.row_of(LABEL, measured) is None
