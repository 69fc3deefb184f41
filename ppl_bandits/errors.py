"""The package's exceptions and its warning."""

FLOAT64_ADVICE = (
    "To turn on float64, call numpyro.enable_x64() at the start of the program "
    "or set JAX_ENABLE_X64=1."
)


class InputError(ValueError):
    """What the user gave is at fault. Any other `ValueError` is a fault of the package."""


class InputTypeError(TypeError):
    """What the user gave is of the wrong type."""


class ModelError(InputError):
    """The model cannot be used as it is written."""


class UnknownError(InputError):
    """No decision has the id, or no arm has the label."""


class ConflictError(InputError):
    """A request to a service is at odds with an earlier one."""


class SamplerError(RuntimeError):
    """A draw was not finite, or is plainly wrong, so no decision was made from it."""


class SamplerWarning(UserWarning):
    """Draws may not follow the posterior."""


class StorageError(OSError):
    """A stored agent's database is locked, full, damaged, too new or out of reach."""
