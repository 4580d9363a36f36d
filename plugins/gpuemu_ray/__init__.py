"""Runs campaigns, and judges candidates, on a Ray cluster."""
