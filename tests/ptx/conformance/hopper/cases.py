"""What sm_90a adds."""

from tests.ptx.conformance.hopper import clusters, copies, products

CASES = [*products.CASES, *copies.CASES, *clusters.CASES]
