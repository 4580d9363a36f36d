"""What each of the oracle's rules earns."""
