"""The activations that can follow a convolution, and their parameters."""

from typing import Any

import numpy as np

from miopy import arguments, dtypes
from miopy.errors import BadParameterError

# Parameters in the order in which kernels read them.
DEFAULTS: dict[str, dict[str, float | None]] = {
    "identity": {},
    "relu": {},
    "leaky_relu": {"slope": 0.01},
    "clip": {"lower": 0.0, "upper": 6.0},
    "prelu": {"slope": None},
    "elu": {"alpha": 1.0},
    "hswish": {"shift": 3.0, "scale": 1 / 6},
    "mish": {"threshold": 20.0},
    "hard_sigmoid": {"scale": 1 / 6, "shift": 0.5},
    "swish": {"slope": 1.0},
    "gelu": {},
}
EXACT_ON_INTEGERS = ("relu", "clip")


def activation_name(given: Any) -> str | None:
    """The name of an activation or of its spelling; None for one that changes nothing."""
    if given is None:
        return None
    name = given.name if isinstance(given, Activation) else arguments.choice("activation", given, [*DEFAULTS])
    return None if name == "identity" else name


class Activation:
    """An activation with its parameters, as in ``Activation("leaky_relu", slope=0.1)``. Immutable."""

    __slots__ = ("_hash", "_name", "_values")

    def __init__(self, name: str, **parameters: Any) -> None:
        self._name = arguments.choice("activation", name, [*DEFAULTS])
        defaults = DEFAULTS[self._name]
        for unknown in parameters.keys() - defaults.keys():
            raise BadParameterError(
                f"activation {self._name} has no parameter {unknown!r}; it takes {', '.join(defaults) or 'none'}"
            )
        self._values: tuple[float, ...] = tuple(
            value for key, given in (defaults | parameters).items() for value in self._numbers(key, given)
        )
        if self._name == "clip" and self._values[0] > self._values[1]:
            raise BadParameterError(f"activation {self!r} needs lower <= upper")
        self._hash = hash((self._name, self._values))

    def _numbers(self, key: str, given: Any) -> list[float]:
        per_channel = self._name == "prelu"
        try:
            values = np.asarray(given.tolist() if hasattr(given, "tolist") else given)
        except ValueError:
            values = np.asarray(None)
        if values.dtype.kind not in "iuf" or values.ndim > per_channel or np.isnan(values).any():
            wanted = "one number per output channel, on the host" if per_channel else "a number"
            raise BadParameterError(f"activation {self._name} has {key}={given!r}; it takes {wanted}")
        return list(values.reshape(-1).tolist())

    @property
    def name(self) -> str:
        return self._name

    @property
    def parameters(self) -> dict[str, Any]:
        if self._name == "prelu":
            return {"slope": self._values}
        return dict(zip(DEFAULTS[self._name], self._values, strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and (self._name, self._values) == (other._name, other._values)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        # The hash of a string differs between processes, so it must not travel.
        return _restore, (self._name, self.parameters)

    def __repr__(self) -> str:
        parameters = "".join(f", {key}={value!r}" for key, value in self.parameters.items())
        return f"Activation({self._name!r}{parameters})"


def _restore(name: str, parameters: dict[str, Any]) -> Activation:
    return Activation(name, **parameters)


def as_activation(given: Any) -> Activation:
    return given if isinstance(given, Activation) else Activation("identity" if given is None else given)


def parameter_array(activation: Activation, channels: int, dtype: str) -> np.ndarray:
    """The parameters as kernels read them."""
    values = np.array([*activation.parameters.values()]).reshape(-1)
    if activation.name == "prelu":
        if values.size not in (1, channels):
            raise BadParameterError(
                f"activation prelu has {values.size} slopes; it needs {channels}, one per output channel"
            )
        values = np.broadcast_to(values, channels)
    return dtypes.convert(values, dtype)
