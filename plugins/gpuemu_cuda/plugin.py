"""Entry point. Imports no framework."""
