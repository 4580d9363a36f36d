"""A launch that keeps each value that it computes, for `gpuemu explain`."""
