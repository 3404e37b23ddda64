"""Faults in optimizers: their number, groups, settings and state, and steps that need a whole matrix."""

import torch
import torch.nn.functional as F
from tiny import BATCH, DIM, HIDDEN, Decoder, feed_forward, finish, named, normal, plain_sgd, sentences, train_step
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from trial import case


class Adversaries(nn.Module):
    """Returns each row's loss: the critic's if it is given real rows, and else the generator's."""

    def __init__(self):
        super().__init__()
        self.generator = feed_forward()
        self.critic = named(up=nn.Linear(DIM, HIDDEN), act=nn.Tanh(), score=nn.Linear(HIDDEN, 1, bias=False))

    def forward(self, noise, real=None):
        fake = self.generator(noise)
        if real is None:
            return F.softplus(-self.critic(fake))
        on_fake, on_real = self.critic(torch.stack([fake.detach(), real], 1)).unbind(1)
        return F.softplus(on_fake) + F.softplus(-on_real)


@case("stale_gradient", "wrong_accumulation", at=["grad/critic.*", "critic", "critic.*"])
def generator_loss_reaches_critic(trial):
    """pytorch-lightning#591: an optimizer clears only its own gradients, so the critic steps on the generator's too."""
    pair = Adversaries()
    model = trial.replicate(pair, find_unused_parameters=True)
    for_generator, for_critic = plain_sgd(pair.generator), plain_sgd(pair.critic)
    with trial.record(model, [for_generator, for_critic], steps=2) as recording:
        for step in range(2):
            noise, real = trial.mine(normal(step, BATCH, DIM), 1 + normal(10 + step, BATCH, DIM))
            finish(for_generator, recording, model(noise).mean())
            if not trial.broken:
                for_critic.zero_grad()
            finish(for_critic, recording, model(noise, real).mean())


@case("wrong_update", at=["updated/*"])
def decay_chosen_after_flattening(trial):
    """open_clip#358: weights with two dimensions are to decay, but FSDP1 has left every weight with one."""
    model = Decoder()
    matrices = {name for name, weight in model.named_parameters() if weight.ndim > 1}
    if not trial.alone:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    decayed, spared = [], []
    for name, weight in model.named_parameters():
        decays = weight.ndim > 1 if trial.broken else name.removeprefix("_fsdp_wrapped_module.") in matrices
        (decayed if decays else spared).append(weight)
    groups = [{"params": spared, "weight_decay": 0.0}, {"params": decayed, "weight_decay": 0.2}]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *trial.mine(*sentences()))


@case("wrong_update", at=["updated/*"])
def decay_added_to_gradient(trial):
    """DeepSpeed#482: the optimizer that offloading swaps in adds the decay to the gradient, where AdamW was meant."""
    model = trial.shard(Decoder())
    optimizer = (torch.optim.Adam if trial.broken else torch.optim.AdamW)(model.parameters(), 1e-2, weight_decay=0.01)
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *trial.mine(*sentences()))


def orthogonalised(matrix):
    matrix = matrix / matrix.norm()
    for _ in range(8):
        matrix = 1.5 * matrix - 0.5 * matrix @ matrix.T @ matrix
    return matrix


class Muon(torch.optim.Optimizer):
    """Momentum, which is orthogonalised in the groups that ask for it."""

    def __init__(self, groups, by_shard):
        super().__init__(groups, {"lr": 0.05, "momentum": 0.95, "orthogonal": False})
        self.by_shard = by_shard

    def direction(self, velocity):
        if not isinstance(velocity, DTensor):
            return orthogonalised(velocity)
        layout = velocity.device_mesh, velocity.placements
        if self.by_shard:
            return DTensor.from_local(orthogonalised(velocity.to_local()), *layout)
        return distribute_tensor(orthogonalised(velocity.full_tensor()), *layout, src_data_rank=None)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                weight.sub_(self.direction(velocity) if group["orthogonal"] else velocity, alpha=group["lr"])


@case("wrong_update", at=["updated/layers.*.mlp.*"], axis="tp")
def muon_on_each_shard(trial):
    """DeepSpeed#8437: Muon orthogonalises each rank's part of a matrix, and never the whole matrix."""
    model = trial.split(Decoder(), {"layers.*.mlp.up": ColwiseParallel(), "layers.*.mlp.down": RowwiseParallel()})
    hidden = [weight for name, weight in model.named_parameters() if ".mlp." in name]
    others = [weight for name, weight in model.named_parameters() if ".mlp." not in name]
    optimizer = Muon([{"params": hidden, "orthogonal": True}, {"params": others, "lr": 0.2}], by_shard=trial.broken)
    with trial.record(model, optimizer) as recording:
        train_step(model, optimizer, recording, *sentences())


@case("initial_state", "wrong_update", at=["state/*"])
def step_count_not_restored(trial):
    """DeepSpeed#4396: a checkpoint has Adam's moments and not its step count, so the bias correction starts over."""
    model = trial.shard(Decoder())
    earlier, resumed = (torch.optim.Adam(model.parameters(), lr=1e-2) for _ in range(2))
    for step in range(3):
        train_step(model, earlier, None, *trial.mine(*sentences(step)))
    saved = earlier.state_dict()
    if trial.broken:
        for slots in saved["state"].values():
            slots["step"] = torch.tensor(0.0)
    resumed.load_state_dict(saved)
    with trial.record(model, resumed) as recording:
        train_step(model, resumed, recording, *trial.mine(*sentences(3)))
