"""The hook spec, and the interfaces that plugins implement."""
