"""Small random models, with random meshes and annotations."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

import apir

MAX_RANKS = 8
MAX_ELEMENTS = 2000


class RandomModel(nn.Module):
    """Each step is a line of Python, so that a failing model can be read."""

    def __init__(self, lines, shapes):
        super().__init__()
        self.lines = tuple(lines)
        self.w = nn.ParameterList(torch.randn(shape, dtype=torch.float64) / 2 for shape in shapes)
        self._code = compile("\n".join(lines), "<random model>", "exec")

    def forward(self, v0, v1):
        names = {"v0": v0, "v1": v1, "w": self.w, "torch": torch, "F": F, "apir": apir}
        exec(self._code, names)
        return names["loss"], names["last"]


class Draft:
    """A random model in the making. `values` has the shape of each name."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.axes = self._random_axes()
        rows, width = self.random.choice([1, 2, 3, 4, 5, 6, 8]), self.random.choice([2, 3, 4, 6])
        middle = self.random.choice([(), (), (3,), (4,)])
        self.inputs = [(rows, *middle, width), (rows, self.random.choice([width, 5]))]
        self.values = {f"v{index}": shape for index, shape in enumerate(self.inputs)}
        self.lines, self.weights = [], []
        self._linear("v0")
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")] + [self._linear] * 5
        for _ in range(self.random.randint(3, 12)):
            self.random.choice(steps)(self._pick())
        names = list(self.values)[2:]
        terms = {names[0], names[-1], *self.random.sample(names, min(2, len(names)))}
        self.lines.append("loss = " + " + ".join(f"{name}.atan().mean()" for name in sorted(terms)))
        self.lines.append(f"last = {names[-1]}")
        self.options = self._random_options()

    def model(self):
        return RandomModel(self.lines, self.weights)

    def batch(self):
        return [torch.randn(shape, dtype=torch.float64) for shape in self.inputs]

    def __str__(self):
        return "\n".join([f"{self.axes} {self.options}", f"inputs {self.inputs}, w {self.weights}", *self.lines])

    def _random_axes(self):
        while True:
            names = self.random.sample(["dp", "fsdp", "sp", "tp", "pp", "pp", "x", "y"], self.random.randint(1, 3))
            axes = {name: self.random.choice([2, 2, 3]) for name in names}
            if math.prod(axes.values()) <= MAX_RANKS:
                return axes

    def _random_options(self):
        annotated = [index for index in range(len(self.weights)) if self.random.random() < 0.3]
        options = {"shard": {f"w.{index}": self._layout(len(self.weights[index])) for index in annotated}}
        if self.random.random() < 0.3:
            options["microbatches"] = self.random.randint(1, 4)
        choices = {
            "schedule": ["1f1b", "1f1b", "gpipe", "interleaved", "zero-bubble", "zbv"],
            "zero_stage": [1, 2, 3],
            "recompute": [None, None, "core_attn", "full_attn", "full"],
            "sequence_parallel": [False, True],
            "bucket_mb": [None, 1e-4],
        }
        return options | {name: self.random.choice(values) for name, values in choices.items()} | {"rng": "exact"}

    def _layout(self, rank):
        entries = [[] for _ in range(rank)]
        for axis in self.random.sample(sorted(self.axes), len(self.axes)):
            if axis != "pp" and rank and self.random.random() < 0.6:
                self.random.choice(entries).append(axis)
        return tuple(tuple(entry) or None for entry in entries)

    def _pick(self, shape=None):
        names = [name for name, held in self.values.items() if shape in (None, held)]
        return names[-1] if shape is None and self.random.random() < 0.6 else self.random.choice(names)

    def _dim(self, name):
        """Rarely the batch, as that turns micro-batches off."""
        rank = len(self.values[name])
        return 0 if rank == 1 or self.random.random() < 0.15 else self.random.randrange(1, rank)

    def _weight(self, *shape):
        if shape in self.weights and self.random.random() < 0.4:
            return f"w[{self.weights.index(shape)}]"
        self.weights.append(shape)
        return f"w[{len(self.weights) - 1}]"

    def _emit(self, code):
        scope = {name: torch.ones(shape, dtype=torch.float64) for name, shape in self.values.items()}
        scope |= {"w": [torch.ones(shape, dtype=torch.float64) for shape in self.weights]}
        shape = tuple(eval(code, scope | {"torch": torch, "F": F, "apir": apir}).shape)
        if shape and 0 < math.prod(shape) <= MAX_ELEMENTS and len(shape) <= 4:
            name = f"v{len(self.values)}"
            self.values[name] = shape
            self.lines.append(f"{name} = {code}  # {shape}")

    def _linear(self, x):
        size, width = self.random.choice([1, 3, 4, 6, 12]), self.values[x][-1]
        bias = self._weight(size) if self.random.random() < 0.5 else None
        self._emit(f"F.linear({x}, {self._weight(size, width)}, {bias})")

    def step_pointwise(self, x):
        self._emit(self.random.choice(["{}.tanh()", "F.gelu({})", "-{}", "{} * 0.5", "{} + 1", "{} / 3"]).format(x))

    def step_binary(self, x):
        self._emit(f"{x} {self.random.choice('+-*')} {self._pick(self.values[x])}")

    def step_scale(self, x):
        shape = [self.random.choice([1, size]) for size in self.values[x][1:]]
        self._emit(f"{x} {self.random.choice('+*')} {self._weight(*shape or [1])}")

    def step_where(self, x):
        self._emit(f"torch.where({self._pick(self.values[x])} > 0.123, {x}, {self._pick(self.values[x])})")

    def step_annotate(self, x):
        self._emit(f"apir.shard({x}, *{self._layout(len(self.values[x]))})")

    step_annotate_again = step_annotate

    def step_reshape(self, x):
        rest, shape = math.prod(self.values[x]), []
        for _ in range(self.random.randint(0, 2)):
            shape.append(self.random.choice([size for size in range(1, rest + 1) if rest % size == 0]))
            rest //= shape[-1]
        self._emit(f"{x}.reshape({[*shape, rest]})")

    def step_unflatten(self, x):
        size = self.values[x][-1]
        self._emit(f"{x}.unflatten(-1, ({self.random.choice([n for n in (1, 2, 3, 4) if size % n == 0])}, -1))")

    def step_flatten(self, x):
        first = self.random.randrange(len(self.values[x]))
        self._emit(f"{x}.flatten({first}, {min(first + 1, len(self.values[x]) - 1)})")

    def step_transpose(self, x):
        self._emit(f"{x}.transpose({self._dim(x)}, {self._dim(x)})")

    def step_cat(self, x):
        join = self.random.choice(["cat", "stack"])
        self._emit(f"torch.{join}([{x}, {self._pick(self.values[x])}], {self._dim(x)})")

    def step_slice(self, x):
        dim = self._dim(x)
        start = self.random.randrange(self.values[x][dim])
        index = self.random.choice([f"{start}:", f":{start + 1}", f"{start}::2", f"{start}"])
        self._emit(f"{x}[{':, ' * dim}{index}]")

    def step_gate(self, x):
        if self.values[x][-1] % 2 == 0:
            self._emit(f"{x}.chunk(2, -1)[0].sigmoid() * {x}.chunk(2, -1)[1]")

    def step_reduce(self, x):
        name = self.random.choice(["sum", "mean", "logsumexp"])
        self._emit(f"{x}.{name}({self._dim(x)}, keepdim={self.random.random() < 0.5})")

    def step_center(self, x):
        self._emit(f"{x} - {x}.{self.random.choice(['mean', 'amax'])}({self._dim(x)}, keepdim=True)")

    def step_along(self, x):
        self._emit(f"{x}.{self.random.choice(['softmax', 'log_softmax', 'cumsum', 'flip'])}({self._dim(x)})")

    def step_norm(self, x):
        width = self.values[x][-1]
        self._emit(f"F.layer_norm({x}, [{width}], {self._weight(width)}, {self._weight(width)}, eps=0.1)")

    def step_product(self, x):
        if len(self.values[x]) > 1:
            self._emit(f"({x} @ {self._pick(self.values[x])}.mT).tanh()")

    def step_dropout(self, x):
        self._emit(f"F.dropout({x}, 0.25)")

    def step_detach(self, x):
        self._emit(f"{x} * {self._pick(self.values[x])}.detach()")

    def step_lookup(self, x):
        self._emit(f"F.embedding((v1.abs() * 10).long() % 7, {self._weight(7, self.values[x][-1])})")

    def step_cross_entropy(self, x):
        if len(self.values[x]) == 2 and self.values[x][0] == self.inputs[1][0]:
            labels = f"(v1[:, 0].abs() * 10).long() % {self.values[x][1]}"
            self._emit(f"{x} * F.cross_entropy({x}, {labels}, reduction='none')[:, None]")

    def step_penalty(self, x):
        self._emit(f"{x} + w[{self.random.randrange(len(self.weights))}].square().mean()")
