"""Checking what torch.compile has made, whole or part by part."""
