"""Making a saved live call again, and shrinking it."""
