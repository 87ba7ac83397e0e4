"""A result that nobody asks for is never computed."""

import unipool
import unipool.core as mx

x = mx.arange(4.0)
unused = mx.exp(x) @ mx.ones((4, 1_000_000))
wanted = x * 2
print("kernels so far:", unipool.pool.stats()["kernels"])
print(wanted)
print("kernels so far:", unipool.pool.stats()["kernels"])
