"""Campaigns: generated cases, their failures, and shrinking them."""
