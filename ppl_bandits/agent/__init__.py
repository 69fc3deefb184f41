"""The stateful face of the library, and the pure round that it drives."""
