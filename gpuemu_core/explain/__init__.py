"""From a stored failure to its cause."""
