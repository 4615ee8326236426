"""Running a captured module op by op, with no passes and no runtime, and comparing it with the model."""

import copy

import torch
from torch.utils import _pytree as pytree

from apir import Mesh
from apir.frontend.capture import capture
from apir.frontend.invocation import Invocation
from apir.ir.verifier import verify

MESH = Mesh(dp=2, tp=2)


def invoke(model, *args, **kwargs):
    return Invocation(model, model.forward, args, kwargs)


def captured(model, *args, rng="exact", **kwargs):
    result = capture(invoke(model, *args, **kwargs), MESH, rng, torch.device("cpu"))
    verify(result.module)
    return result


def call_op(definition, operands, attrs):
    args, kwargs = definition.schema.call_arguments(operands, attrs, "cpu")
    returned = definition.op(*args, **kwargs)
    return [item for item in pytree.tree_leaves(returned) if torch.is_tensor(item)]


def draw(op, source, operands):
    attrs = op.attrs
    with torch.random.fork_rng():
        if "draw" in attrs:
            torch.manual_seed(int(source) + attrs["draw"])
        else:
            torch.set_rng_state(source)
        if op.name == "rng.call":
            definition, inner = op.definition.inner(attrs)
            drawn = call_op(definition, operands, inner)
        else:
            stride = attrs.get("stride") or torch.empty(attrs["size"]).stride()
            empty = torch.empty_strided(attrs["size"], stride, dtype=attrs["dtype"])
            drawn = [getattr(empty, attrs["method"])(*attrs["args"])]
        return drawn if "draw" in attrs else [*drawn, torch.get_rng_state()]


def evaluate(function, arguments):
    """Every value is a contiguous copy, so that nothing can depend on strides or on shared memory."""

    def fresh(tensor):
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    values = dict(zip(function.args, map(fresh, arguments), strict=True))
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for op in function.ops:
            operands = [values[operand] for operand in op.operands]
            if op.name.startswith("rng."):
                results = draw(op, operands[0], operands[1:])
            else:
                results = operands if op.name == "dist.reshard" else call_op(op.definition, operands, op.attrs)
            values.update(zip(op.results, map(fresh, results)))
    return [values[result] for result in function.results]


def tangent_for(shape, dtype):
    return torch.randn(tuple(shape), generator=torch.Generator().manual_seed(1), dtype=torch.float64).to(dtype)


def run(result, invocation):
    """What the model returns, and its gradients by name. Buffers and the generator are updated."""
    function, arguments = result.module.entry, result.arguments(invocation)
    for arg in function.args[len(arguments) :]:
        if arg.attrs["role"] == "tangent":
            arguments.append(tangent_for(arg.type.shape, arg.type.dtype))
        else:
            arguments.append(torch.get_rng_state() if arg.type.shape else torch.tensor(7))
    outputs, gradients = [], {}
    for tensor, attrs in zip(evaluate(function, arguments), function.result_attrs):
        if attrs["role"] == "output":
            outputs.append(tensor)
        elif attrs["role"] == "update":
            result.apply_update(invocation, attrs["of"], tensor)
        elif attrs["role"] == "random":
            torch.set_rng_state(tensor)
        else:
            gradients[function.args[attrs["of"]].name] = tensor
    return result.output(invocation, outputs), gradients


def tensors_of(tree):
    found = []
    for leaf in pytree.tree_leaves(tree):
        found += [leaf] if torch.is_tensor(leaf) else tensors_of(vars(leaf)) if hasattr(leaf, "__dict__") else []
    return list({id(tensor): tensor for tensor in found}.values())


def assert_like_eager(model, *args, twin=None, **kwargs):
    """Outputs, gradients, buffers, inputs and the generator's state all equal the model's own."""
    twin, twin_args, twin_kwargs = twin or copy.deepcopy(model), copy.deepcopy(args), copy.deepcopy(kwargs)
    start = torch.get_rng_state()
    expected = twin(*twin_args, **twin_kwargs)
    end = torch.get_rng_state()
    roots = [tensor for tensor in tensors_of(expected) if tensor.requires_grad]
    with torch.autocast("cpu", enabled=False):
        torch.autograd.backward(roots, [tangent_for(root.shape, root.dtype) for root in roots])

    torch.set_rng_state(start)
    key = invoke(model, *args, **kwargs).key
    result, invocation = captured(model, *args, **kwargs), invoke(model, *args, **kwargs)
    assert invocation.key == key and result.holds(invocation) and torch.equal(torch.get_rng_state(), start)
    actual, gradients = run(result, invocation)
    assert type(actual) is type(expected) and torch.equal(torch.get_rng_state(), end)
    torch.testing.assert_close(tensors_of(actual), tensors_of(expected))
    twin_call = invoke(twin, *twin_args, **twin_kwargs)
    sources = [*twin.named_parameters(), *zip(twin_call.input_names(), twin_call.inputs)]
    torch.testing.assert_close(gradients, {name: each.grad for name, each in sources if each.grad is not None})
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    torch.testing.assert_close(invocation.inputs, twin_call.inputs)
    return result


class Apply(torch.nn.Module):
    """`function(self, *inputs)`, with a weight `w`, a layer `linear` and a buffer `total`, all in float64."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        self.w, self.linear = torch.nn.Parameter(torch.randn(4, 6)), torch.nn.Linear(6, 6)
        self.register_buffer("total", torch.randn(6))
        for name, member in members.items():
            setattr(self, name, member)
        self.double()

    def forward(self, *inputs, **named):
        return self.function(self, *inputs, **named)


def rows(*shape):
    return torch.randn(shape or (4, 6), dtype=torch.float64)
