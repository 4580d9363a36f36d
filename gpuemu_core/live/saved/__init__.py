"""Saving a failed call as data, and building it again."""
