"""What sm_90a adds."""

from tests.ptx.conformance.hopper import clusters, copies, products, sparse

CASES = [*products.CASES, *sparse.CASES, *copies.CASES, *clusters.CASES]
