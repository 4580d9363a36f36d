"""Steering a campaign by what the kernel's code tests, and by what it has not yet done."""
