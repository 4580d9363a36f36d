"""All that adapters and plugins may import of the core. It is private to gpuemu's own packages."""
