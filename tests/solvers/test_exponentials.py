"""The activations that take an exponential, over the whole range of float32."""

import math

import numpy as np
import pytest

import miopy

_MAGNITUDES = np.concatenate([np.linspace(0, 12, 3001), np.linspace(12, 130, 1000), np.geomspace(1e-30, 3e38, 1000)])
X = np.concatenate([_MAGNITUDES, -_MAGNITUDES, [np.inf, -np.inf, np.nan]]).astype(np.float32)
FORMULAS = {
    "swish": (miopy.Activation("swish"), lambda v: v / (1 + np.exp(-v))),
    "swish-falling": (miopy.Activation("swish", slope=-1.702), lambda v: v / (1 + np.exp(1.702 * v))),
    "mish": (miopy.Activation("mish", threshold=np.inf), lambda v: v * np.tanh(np.logaddexp(0, v))),
    "elu": (miopy.Activation("elu", alpha=1.5), lambda v: np.where(v < 0, 1.5 * np.expm1(v), v)),
    "gelu": (miopy.Activation("gelu"), lambda v: v * np.vectorize(math.erfc)(-v / math.sqrt(2)) / 2),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_it_is_within_a_few_units_in_the_last_place(handle, name):
    activation, formula = FORMULAS[name]
    with np.errstate(all="ignore"):
        expected = formula(X.astype(np.float64))
    ones = np.ones((1, 1, 1), np.float32)
    got = miopy.convolution_forward(X[None, None], ones, activation=activation, math="strict", handle=handle)[0, 0]
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    # Far from zero, the units of the argument would hide a tail that does not vanish.
    unit = 2.0**-23 * np.maximum(np.abs(expected), np.minimum(np.abs(X), 1))
    assert (np.abs(got[finite] - expected[finite]) <= 4 * unit[finite]).all()
