"""Calling a kernel, and observing what it does."""
