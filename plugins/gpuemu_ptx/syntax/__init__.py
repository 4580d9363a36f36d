"""Reading PTX. Needs nothing but the standard library."""
