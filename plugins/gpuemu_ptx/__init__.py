"""PTX: its one parser, and the engine that runs its threads under a sanitizer."""
