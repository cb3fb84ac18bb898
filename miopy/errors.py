"""Everything that miopy raises or warns with."""


class MiopyError(Exception):
    """The base of all miopy's errors."""


class BadParameterError(MiopyError, ValueError):
    """An argument is wrong. The message names it, what was given and what would fit."""


class DeviceLimitError(BadParameterError, MemoryError):
    """A tensor is larger than the device can hold."""


class DeviceError(MiopyError, RuntimeError):
    """No usable device, or the driver failed."""


class BuildError(DeviceError):
    """The driver could not build a kernel."""


class NotFoundError(MiopyError, LookupError):
    """No solver can be chosen: frozen mode has no record, or every candidate failed."""


class MiopyWarning(UserWarning):
    """The result is right, but something deserves attention."""
