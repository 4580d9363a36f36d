"""Thirty faults that few inputs show, in two halves, and the study of docs/rare-faults.md.

Each file of `tuning/` and `held_out/` is a faulty kernel as its author left it, and a target:
`gpuemu fuzz benchmarks.rare_faults.tuning.NAME:kernel --op OP`. The folder's `__init__.py` lists the fixes.
"""
