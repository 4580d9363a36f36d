"""Running a jaxpr in numpy. Nothing is compiled, so a new shape is free and XLA's faults are not shared."""
