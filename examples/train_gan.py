"""Train a GAN to draw points on a ring: two models, two optimizers and two schedulers in one trial.

All ranks in one process:  python examples/train_gan.py
A process per rank:        torchrun --nproc-per-node 2 examples/train_gan.py --mesh fsdp=2 --checkpoints gan

With --checkpoints, the same command goes on from where it was stopped, on any mesh.
"""

import argparse
import math
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import apir

NOISE, WIDTH, RADIUS = 8, 64, 2.0


def ring(count: int) -> Tensor:
    angles = 2 * math.pi * torch.arange(count) / count
    return RADIUS * torch.stack([angles.cos(), angles.sin()], 1)


def network(inputs: int, outputs: int) -> nn.Module:
    hidden = nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs))


class Gan(apir.Trial):
    def __init__(self, context: Any) -> None:
        self.context = context
        self.generator = context.wrap_model(network(NOISE, 2).to(context.device))
        self.critic = context.wrap_model(network(2, 1).to(context.device))
        self.generator_optimizer, self.critic_optimizer = map(self.optimizer_for, (self.generator, self.critic))

    def optimizer_for(self, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = self.context.wrap_optimizer(torch.optim.Adam(model.parameters(), 2e-3, betas=(0.5, 0.99)))
        self.context.wrap_lr_scheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.85), step_mode="epoch")
        return optimizer

    def draw(self, like: Tensor) -> Tensor:
        return self.generator(torch.randn(len(like), NOISE).to(like.device))

    def train_batch(self, real: Tensor, epoch_idx: int, batch_idx: int) -> dict[str, Tensor]:
        fake = self.draw(real)
        critic_loss = F.softplus(-self.critic(real)).mean() + F.softplus(self.critic(fake.detach())).mean()
        self.context.backward(critic_loss)
        self.context.step_optimizer(self.critic_optimizer, clip=1.0)

        generator_loss = F.softplus(-self.critic(fake)).mean()
        self.context.backward(generator_loss, inputs=list(self.generator.parameters()))
        self.context.step_optimizer(self.generator_optimizer, clip=1.0)
        return {"critic": critic_loss, "generator": generator_loss}

    def evaluate_batch(self, real: Tensor) -> dict[str, Tensor]:
        return {"off_the_ring": (self.draw(real).norm(dim=1) - RADIUS).abs().mean()}

    def build_training_data_loader(self) -> DataLoader[Tensor]:
        return DataLoader(ring(4096), batch_size=64, shuffle=True)  # type: ignore[arg-type]

    def build_validation_data_loader(self) -> DataLoader[Tensor]:
        return DataLoader(ring(512), batch_size=64)  # type: ignore[arg-type]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mesh", default="dp=2", help="axes and their sizes (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=640, help="64 make an epoch (default: %(default)s)")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="where to save after each epoch, and resume from")
    options = parser.parse_args()

    torch.manual_seed(0)
    engine = apir.Engine.from_trial(Gan, mesh=apir.Mesh.parse(options.mesh))
    saving = [apir.callbacks.Checkpoint(options.checkpoints)] if options.checkpoints else []
    engine.fit(max_steps=options.steps, callbacks=[apir.callbacks.ProgressBar(), *saving])
    distance = engine.evaluate()["off_the_ring"]
    if engine.mesh.rank == 0:
        print(f"After {engine.step} steps, drawn points lie {distance:.3f} from a ring of radius {RADIUS:g}.")


if __name__ == "__main__":
    try:
        main()
    except apir.Error as error:
        sys.exit(f"error: {error}")
