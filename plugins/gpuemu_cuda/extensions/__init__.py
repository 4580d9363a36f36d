"""torch extensions, built from their sources for the emulated GPU."""
