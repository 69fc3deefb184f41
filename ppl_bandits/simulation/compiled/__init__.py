"""The compiled loops, for samplers that are JAX functions throughout."""
