"""Frozen values: ops, observations, verdicts and results."""
