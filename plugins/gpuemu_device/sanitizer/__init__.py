"""Checks of memory accesses, as native routines for any engine's loads and stores to call."""
