"""Sequences of random keys that are cheap to step through on the host."""

import jax
import numpy as np

from ppl_bandits._utils import _options


class Stream:
    """Threefry keys that differ by a counter, which is how JAX makes keys from seeds too."""

    def __init__(self, origin: int, used: int = 1) -> None:
        self._origin, self._used = origin, used

    @property
    def position(self) -> tuple[int, int]:
        """The arguments for a stream that carries on from here."""
        return self._origin, self._used

    def copy(self) -> "Stream":
        return Stream(self._origin, self._used)

    @classmethod
    def spawn(cls, seed: int | None, count: int) -> list["Stream"]:
        if seed is not None:
            seed = _options.whole_number("seed", seed, 0)
        origins = np.random.SeedSequence(seed).generate_state(count, np.uint64)
        return [cls(int(origin)) for origin in origins]

    @property
    def first_key(self) -> np.ndarray:
        """A key that `key` never returns."""
        return self._words(0)

    @property
    def key(self) -> np.ndarray:
        return self._words(self._used)

    def take(self) -> np.ndarray:
        self._used += 1
        return self._words(self._used - 1)

    def entropy(self) -> int:
        """The next key as one number."""
        return int.from_bytes(self.take().tobytes())

    def generator(self) -> np.random.Generator:
        """NumPy's random numbers, seeded by the next key."""
        return np.random.default_rng(self.take())

    def _words(self, position: int) -> np.ndarray:
        return np.array(divmod((self._origin + position) % 2**64, 2**32), np.uint32)


def as_key(words: jax.Array) -> jax.Array:
    """Compiled functions take a key as its two raw words, which cost nothing to make."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def key_from(rng: np.random.Generator) -> np.ndarray:
    return np.array(divmod(rng.bit_generator.random_raw(), 2**32), np.uint32)
