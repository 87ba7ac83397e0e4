"""One processor reads what the other wrote. The scheduler orders them, and nothing is moved by hand."""

import unipool.core as mx

gpu = mx.gpu if mx.is_available(mx.gpu) else mx.new_stream(mx.cpu)
a, b = mx.ones(3), mx.arange(3)
c = mx.add(a, b, stream=mx.cpu)
d = mx.add(a, c, stream=gpu)
print(d)
