"""A matrix product on the default device: the GPU, if there is one."""

import unipool.core as mx

x = mx.random.normal((1024, 1024))
z = x @ x
mx.eval(z)
print(z.shape, z.dtype, mx.default_device())
