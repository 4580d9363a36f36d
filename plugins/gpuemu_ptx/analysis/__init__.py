"""What can be told of a function without running it."""
