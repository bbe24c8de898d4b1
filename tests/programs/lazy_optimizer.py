"""A lazy optimizer in NumPy and float64. It does all work at once, and on whole arrays."""

import numpy as np

RATE = 0.125
# The arguments of the three rules. A small epsilon would turn rounding into whole steps.
RULES = {
    "SGD": {"momentum": 0.5},
    "Adagrad": {"initial_accumulator_value": 0.25, "epsilon": 2**-6},
    "Adam": {"beta_1": 0.5, "beta_2": 0.75, "epsilon": 2**-6},
}


def movement(rule, gradient, first, second, step):
    """How far a rule moves a weight, and its two new slots."""
    if rule == "SGD":
        first = 0.5 * first - RATE * gradient
        return first, first, second
    if rule == "Adagrad":
        second = second + gradient**2
        return -RATE * gradient / np.sqrt(0.25 + second + 2**-6), first, second
    first, second = 0.5 * first + 0.5 * gradient, 0.75 * second + 0.25 * gradient**2
    rate = RATE * np.sqrt(1 - 0.75**step) / (1 - 0.5**step)
    return -rate * first / (np.sqrt(second) + 2**-6), first, second


class State:
    """The state for the elements `trained` of the array `weight`, which others may write too.

    With `has_copy`, steps add up in a copy that is not rounded to the weight's dtype.
    """

    def __init__(self, weight, trained, has_copy):
        self.weight, self.trained, self.has_copy = weight, trained, has_copy
        self.values = weight.copy() if has_copy else weight
        self.last_weight = weight.copy()
        self.first, self.second, self.total, self.average = np.zeros((4, *weight.shape))
        self.touched = np.zeros(weight.shape, bool)

    @staticmethod
    def of_rows(states, rows):
        """The state of some rows of a table that has none in a copy. Row -1 is a fresh one."""

        def pick(name):
            whole = np.concatenate([getattr(state, name) for state in states])
            return np.pad(whole, [(0, 1), (0, 0)])[rows]

        new = State(pick("weight"), np.ones_like(pick("trained")), has_copy=False)
        for name in ("last_weight", "first", "second", "total", "average", "touched"):
            setattr(new, name, pick(name))
        return new

    def take_writes(self):
        np.copyto(self.values, self.weight, where=self.weight != self.last_weight)

    def reset(self, rows):
        """Gives `rows`, which is any NumPy key, the state of rows that were never trained."""
        self.first[rows] = self.second[rows] = self.total[rows] = self.touched[rows] = 0
        self.average[rows] = self.values[rows] = self.last_weight[rows] = self.weight[rows]


class LazyOptimizer:
    """Takes the options of a Keras optimizer. `store(i, values)` rounds values into weight `i`."""

    def __init__(self, rule, options, states, store):
        self.rule, self.options, self.states, self.store = rule, options, states, store
        self.calls, self.steps = 0, options.get("gradient_accumulation_steps", 1)

    def apply(self, gradients):
        """Takes a gradient and a mask of its elements, by the number of the weight."""
        for state in self.states:
            state.take_writes()
        for i, (gradient, touched) in gradients.items():
            self.states[i].total[touched] += gradient[touched] / self.steps
            self.states[i].touched |= touched
        step = self.calls // self.steps + 1
        self.calls += 1
        if self.calls % self.steps == 0:
            self._update([self.states[i] for i in gradients], step)
        frequency = self.options.get("ema_overwrite_frequency")
        momentum = self.options.get("ema_momentum", 0) * (step > 1)
        for i, state in enumerate(self.states):
            if not state.has_copy:  # The average is that of the rounded weight.
                self.store(i, state.values)
            state.average += (1 - momentum) * (state.values - state.average)
        self._end(overwrite=frequency and step % frequency == 0)

    def finalize(self):
        for state in self.states:
            state.take_writes()
        self._end(overwrite=self.options.get("use_ema"))

    def _update(self, states, step):
        norms = [np.linalg.norm(state.total) for state in states]
        for state, norm in zip(states, norms, strict=True):
            gradient = state.total
            if limit := self.options.get("clipnorm"):
                gradient = gradient * limit / max(norm, limit)
            if limit := self.options.get("global_clipnorm"):
                gradient = gradient * limit / max(np.linalg.norm(norms), limit)
            if limit := self.options.get("clipvalue"):
                gradient = np.clip(gradient, -limit, limit)
            move, *slots = movement(self.rule, gradient, state.first, state.second, step)
            values = state.values * (1 - RATE * self.options.get("weight_decay", 0)) + move
            olds = (state.values, state.first, state.second)
            for old, new in zip(olds, (values, *slots), strict=True):
                np.copyto(old, new, where=state.touched)
        for state in self.states:
            state.total[...] = state.touched[...] = 0

    def _end(self, overwrite):
        for i, state in enumerate(self.states):
            if overwrite:
                np.copyto(state.values, state.average, where=state.trained)
            self.store(i, state.values)
            state.last_weight = state.weight.copy()
