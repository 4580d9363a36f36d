"""One call's stay on the emulated device or on a real one."""
