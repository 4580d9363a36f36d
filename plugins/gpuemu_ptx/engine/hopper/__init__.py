"""What sm_90 adds: products of a warpgroup, bulk and tensor copies, and clusters of blocks."""
