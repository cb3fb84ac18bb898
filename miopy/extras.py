"""What a network's layer may ask of a convolution's kernels, beyond what the public calls can."""

from typing import Literal, NamedTuple

from miopy.activation import Activation


class Extras(NamedTuple):
    """A problem carries them beside its fields, so records, pins and logged lines hold with them and without.

    With all of them, a result is `activation(factor * (conv(input_activation(x)) + bias + residual + addend))`.
    """

    # A 16-bit type, in place of the accumulators'. Only without a scale.
    bias_dtype: str | None = None
    # Any but prelu. Its values are rounded to the input's type, and the padding comes after it.
    input_activation: Activation | None = None
    # A second tensor like the residual.
    addend: bool = False
    factor: float = 1.0
    # The weights lie channels first, and are reordered to the problem's `weight_layout`, which has them last.
    reorders_weights: bool = False
    # Whether the tensor "moments" gets those of each channel of the stored result, in each image or in all of them:
    # a pivot near the values, the sum of their gaps from it, the sum of those squared, and their count.
    moments: Literal["image", "batch"] | None = None
    # Whether the activation's input is `x * input_scale + input_shift`, with a number for each channel of each image
    # or of all of them. It needs an `input_activation`, if only the identity.
    input_terms: Literal["image", "batch"] | None = None

    @property
    def words(self) -> list[str]:
        unusual = ((name, value) for name, value in self._asdict().items() if value != self._field_defaults[name])
        return [name if value is True else f"{name}={value}" for name, value in unusual]


NONE = Extras()
