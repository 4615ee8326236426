"""What a training script does around a compiled model, compared with the same script without apir."""

import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from processes import run_in_processes
from sharded_tensors import assert_same, randn
from torch import nn, optim
from torch.optim import swa_utils

import apir

pytestmark = pytest.mark.filterwarnings("ignore:.*has no sharding rule")

LABELS = torch.tensor([3, 0, -100, 6, 2])


class Classifier(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 7)

    def forward(self, x):
        hidden = self.down(self.up(x).tanh())
        logits = self.head(hidden.sin())
        return F.cross_entropy(logits, LABELS), logits, hidden


def pair(mesh, width=6):
    torch.manual_seed(0)
    model = Classifier(width).double()
    shard = {"up.weight": ("tp", None), "head.weight": ("tp", None)} if "tp" in mesh else {}
    return apir.compile(copy.deepcopy(model), apir.Mesh.parse(mesh), shard=shard), model


def compare(script, models, **tolerances):
    results = []
    for model in models:
        torch.manual_seed(1)
        results.append(script(model, randn(5, 4)))
    assert_same(*results, **tolerances)


def gradients(model, x):
    model(x)[0].backward()
    return [parameter.grad for parameter in model.parameters()]


def step(model, x, optimizer):
    def closure():
        optimizer.zero_grad()
        loss = model(x)[0]
        loss.backward()
        return loss

    return optimizer.step(closure)


def optimizers():
    for name, kind in vars(optim).items():
        # SparseAdam wants sparse gradients.
        if inspect.isclass(kind) and name not in ("Optimizer", "SparseAdam"):
            modes = [mode for mode in ("foreach", "fused") if mode in inspect.signature(kind).parameters]
            yield from ((name, mode) for mode in (None, *modes))


@pytest.fixture(scope="module")
def shared_pair():
    return pair("tp=2,pp=2")


@pytest.mark.parametrize(("name", "mode"), list(optimizers()))
def test_every_optimizer_with_a_schedule_and_a_restart(shared_pair, name, mode):
    def script(model, x):
        model.load_state_dict(Classifier().state_dict())
        parameters = [each for each in model.parameters() if name != "Muon" or each.dim() == 2]
        options = {mode: True} if mode else {"max_iter": 3} if name == "LBFGS" else {}
        first, second = (getattr(optim, name)(parameters, lr=0.01, **options) for _ in range(2))
        schedule, file = optim.lr_scheduler.StepLR(first, 1), io.BytesIO()
        step(model, x, first)
        schedule.step()
        torch.save(apir.full(first.state_dict()), file)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return step(model, x, second), model.state_dict()

    # Muon computes its steps in bfloat16.
    compare(script, shared_pair, **{"rtol": 0, "atol": 1e-3} if name == "Muon" else {})


def clipping(model, x):
    found, clip = gradients(model, x), nn.utils.clip_grad_norm_
    norms = [clip(model.parameters(), 0.1), clip(model.parameters(), 0.01, "inf", foreach=False)]
    nn.utils.clip_grad_value_(model.parameters(), 1e-3)
    return norms, found


def initializing(model, x):
    gradients(model, x)
    nn.init.orthogonal_(model.up.weight), nn.init.trunc_normal_(model.head.weight), model.down.reset_parameters()
    return model(x)


def averaging(model, x):
    optimizer, by_hand = optim.SGD(model.parameters(), lr=0.1), copy.deepcopy(model.state_dict())
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    for _ in range(2):
        step(model, x, optimizer)
        averaged.update_parameters(model)
        for name, value in model.state_dict().items():
            by_hand[name].lerp_(value, 0.1)
    return averaged(x), by_hand


def writing_to_data(model, x):
    gradients(model, x)
    for parameter in model.parameters():
        parameter.data -= parameter.grad.data
        parameter.data[0] = 0.5
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 2, model.parameters())
    return model(x)


def casting(model, x):
    gradients(model, x)
    return model.half().to("cpu").double()(x)


def hooking(model, x):
    model.up.weight.register_hook(lambda gradient: gradient.clamp(min=0))
    gradients(model, x)
    model.head.weight.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", -parameter.grad))
    return gradients(model, x)


def copying(model, x):
    gradients(model, x)
    copied = copy.deepcopy(model)
    step(copied, x, optim.SGD(copied.parameters(), lr=1))
    return copied(x), model(x)


def measuring(model, x):
    with torch.inference_mode():
        logits, kept = model(x)[1], LABELS >= 0
        logits[:, 0] = -torch.inf
        accuracy = (logits.argmax(-1) == LABELS)[kept].double().mean().item()
        return accuracy, logits.topk(2), logits[kept], logits.cpu().numpy().copy(), logits.softmax(-1).multinomial(1)


def accumulating(model, x):
    for rows in (x, x + 1):
        loss = model(rows)[0]
        loss /= 2
        loss.backward()
    return [parameter.grad for parameter in model.parameters()]


SCRIPTS = [clipping, initializing, averaging, writing_to_data, casting, hooking, copying, measuring, accumulating]


@pytest.mark.parametrize(
    ("script", "mesh"), [(script, ["dp=2,tp=2", "tp=2,pp=2"][index % 2]) for index, script in enumerate(SCRIPTS)]
)
def test_scripts(script, mesh):
    compare(script, pair(mesh))


def test_a_hook_on_a_hidden_state_cannot_miss_a_gradient():
    loss, _, hidden = pair("tp=2")[0](randn(5, 4))
    hidden.retain_grad()
    with pytest.raises(apir.Error, match="retain_grad"):
        loss.backward()


def keeping_gradients(model, x):
    """Their memory is large enough to be used again."""
    kept = []
    for count in range(3):
        kept.append([gradient.detach() for gradient in gradients(model, x + count)])
        model.zero_grad()
    return kept


def check_scripts():
    compare(keeping_gradients, pair("dp=2", width=256))
    for script, mesh in ((averaging, "pp=2"), (writing_to_data, "pp=2"), (measuring, "tp=2")):
        compare(script, pair(mesh))


@pytest.mark.slow
def test_in_real_processes():
    run_in_processes(check_scripts, 2)
