"""The kernels that are timed. This file is run beside copies of the release's own, so both trees get one source."""

import functools

import elementwise
import norms
import products
import softmaxes

silu = functools.partial(elementwise.silu, variant="plain")
gelu_buggy = functools.partial(elementwise.gelu, variant="no_half")
softmax = functools.partial(softmaxes.softmax, variant="plain")
rmsnorm_buggy = functools.partial(norms.rmsnorm, variant="eps_outside")
layernorm = functools.partial(norms.layernorm, variant="plain")
matmul = functools.partial(products.matmul, variant="plain")
