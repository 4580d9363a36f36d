"""Many candidates at once: where they come from, the workers that judge them, and where the answers go."""
