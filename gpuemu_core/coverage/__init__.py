"""What a call does in the kernel's own Python: the branches that it takes, and the tests that it makes."""
