"""Generated kernels as a source of cases: a problem and a candidate in, a verdict out."""
