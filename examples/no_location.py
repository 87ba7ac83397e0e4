"""Arrays have no location: a device only says who runs the next operation."""

import unipool.core as mx

mx.set_default_device(mx.cpu)
a = mx.array([1.0, 2.0, 3.0, 4.0])

mx.set_default_device(mx.gpu if mx.is_available(mx.gpu) else mx.cpu)
b = mx.array([1.0, 2.0, 3.0, 4.0])

print(a + b)
