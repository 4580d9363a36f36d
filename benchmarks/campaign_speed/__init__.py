"""Cases a second, against the release ee787ff on the same cases. docs/speed.md has the method and the figures."""
