"""The code for each kind of instruction."""
