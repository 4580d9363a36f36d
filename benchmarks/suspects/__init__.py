"""How often `gpuemu explain` names the mutated line of a killed mutant."""
