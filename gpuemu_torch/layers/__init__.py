"""Under GPUEMU_WATCH=auto: checking the layers of transformers, vLLM and SGLang whose meaning is known."""
