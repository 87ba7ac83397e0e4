"""Neural networks: modules, layers, losses and initialisers."""

from unipool.nn import init, layers, losses, utils
from unipool.nn.layers import *
from unipool.nn.utils import average_gradients, value_and_grad
