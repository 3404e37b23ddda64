"""Faults in the loop around the step: accumulation, schedules and the order of the data."""

import torch
from tiny import BATCH, Decoder, cross_entropy, plain_sgd, sentences, train_step
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from trial import case


@case("wrong_clip_norm", "wrong_accumulation")
def clipped_after_each_microbatch(trial):
    """lingua#59: the running sum of gradients is clipped after every microbatch, so the early ones shrink most."""
    model = trial.shard(Decoder())
    optimizer = plain_sgd(model, lr=1.0)
    with trial.record(model, optimizer) as recording:
        for micro in range(3):
            tokens, labels = trial.mine(*sentences(micro, rows=8))
            loss = cross_entropy(model(tokens), labels) / 3
            loss.backward()
            recording.log(loss=loss, labels=labels)
            if trial.broken or micro == 2:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()


@case("wrong_update", at=["updated/*"], axis="ddp")
def plateau_judged_per_rank(trial):
    """DALLE-pytorch#268: ReduceLROnPlateau is given the local loss, so only some ranks lower their learning rate."""
    model = trial.replicate(Decoder())
    optimizer = plain_sgd(model)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    with trial.record(model, optimizer, steps=3) as recording:
        for step in range(3):
            loss = train_step(model, optimizer, recording, *trial.mine(*sentences(step)))
            schedule.step(loss if trial.broken else trial.sum(loss) / trial.world)
    # The fault is that the ranks disagree, and not that all of them do the same wrong thing.
    rates = torch.cat(trial.gather(torch.tensor(schedule.get_last_lr())))
    assert (len(rates.unique()) > 1) == trial.broken


@case("data_mismatch", at=["input/*"])
def epochs_in_one_order(trial):
    """pytorch#31771: nothing calls the distributed sampler's set_epoch, so every epoch has the same batches."""
    model = trial.replicate(Decoder())
    optimizer = plain_sgd(model)
    dataset = TensorDataset(*sentences(rows=2 * BATCH))
    sampler = DistributedSampler(dataset, trial.world, trial.rank)
    with trial.record(model, optimizer, steps=4) as recording:
        for epoch in range(2):
            if not trial.broken:
                sampler.set_epoch(epoch)
            for tokens, labels in DataLoader(dataset, BATCH // trial.world, sampler=sampler):
                train_step(model, optimizer, recording, tokens, labels)
