"""torch.nn.Module as a function of its weights, buffers and mode."""
