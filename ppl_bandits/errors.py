"""The package's exceptions and its warning."""

FLOAT64_ADVICE = (
    "To turn on float64, call numpyro.enable_x64() at the start of the program "
    "or set JAX_ENABLE_X64=1."
)


class ModelError(ValueError):
    """The model cannot be used as it is written."""


class SamplerError(RuntimeError):
    """A draw was not finite, so no decision was made from it."""


class SamplerWarning(UserWarning):
    """Draws may not follow the posterior."""
