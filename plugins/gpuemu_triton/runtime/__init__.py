"""How launches get from Triton's runtime to the engine."""
