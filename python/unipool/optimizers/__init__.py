"""Optimizers and learning-rate schedules."""

from unipool.optimizers.base import MultiOptimizer, Optimizer
from unipool.optimizers.optimizers import (
    SGD,
    AdaDelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Lion,
    Muon,
    RMSprop,
    clip_grad_norm,
)
from unipool.optimizers.schedulers import (
    cosine_decay,
    exponential_decay,
    join_schedules,
    linear_schedule,
    step_decay,
)
from unipool.utils import tree_flatten, tree_map, tree_merge, tree_reduce, tree_unflatten
