"""From example calls to an op."""
