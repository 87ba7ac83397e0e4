"""Schedules: functions from the number of steps taken to a value, such as a learning rate."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import unipool.core as mx

Schedule = Callable[[Any], Any]


def _check_positive(name: str, steps: int) -> None:
    if steps < 1:
        raise ValueError(f"{name} must be at least 1, not {steps}")


def exponential_decay(init: float, decay_rate: float) -> Schedule:
    """`init * decay_rate ** step`."""
    return lambda step: init * decay_rate**step


def step_decay(init: float, decay_rate: float, step_size: int) -> Schedule:
    """Starts at `init`, and is multiplied by `decay_rate` every `step_size` steps."""
    _check_positive("step_size", step_size)
    return lambda step: init * decay_rate ** (step // step_size)


def cosine_decay(init: float, decay_steps: int, end: float = 0.0) -> Schedule:
    """Falls from `init` to `end` along half a cosine, and stays there after `decay_steps`."""
    _check_positive("decay_steps", decay_steps)

    def schedule(step: Any) -> mx.array:
        angle = mx.minimum(step, decay_steps) * (math.pi / decay_steps)
        return end + (init - end) * 0.5 * (1 + mx.cos(angle))

    return schedule


def linear_schedule(init: float, end: float, steps: int) -> Schedule:
    """Goes evenly from `init` to `end`, and stays there after `steps`."""
    _check_positive("steps", steps)
    return lambda step: init + mx.minimum(step, steps) * ((end - init) / steps)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Changes to the next schedule at each boundary, and counts its steps from there."""
    if not schedules or len(boundaries) != len(schedules) - 1:
        counts = f"{len(schedules)} schedules and {len(boundaries)} boundaries"
        raise ValueError(f"[join_schedules] needs one more schedule than boundaries, not {counts}")

    def schedule(step: Any) -> Any:
        value = schedules[0](step)
        for boundary, later in zip(boundaries, schedules[1:]):
            value = mx.where(step < boundary, value, later(step - boundary))
        return value

    return schedule
