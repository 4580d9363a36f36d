"""The tensor cores: products of matrices that a warp holds in its registers, and their loads and stores."""
