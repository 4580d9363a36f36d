"""The reference of a `jax.jit` function that names none: the jaxpr that XLA was given, run in numpy."""
