"""One posterior from several processes, each of which passes over its own shard of the data.

torchrun --standalone --nproc-per-node 2 examples/several_devices.py
"""

import os

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

import sublace

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if on_gpus else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
train, validation, test = zip(x.split([1000, 400, 397]), y.split([1000, 400, 397]), strict=True)

# Every rank needs the same weights, as it would have from a checkpoint.
model = nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10)).to(device)
if rank == 0:
    model = sublace.train(model, train, "categorical", learning_rate=0.01)
for tensor in model.state_dict().values():
    distributed.broadcast(tensor, src=0)


def shard(data):
    return tuple(tensor[rank::ranks] for tensor in data)


posterior = sublace.subnetwork(
    model,
    shard(train),
    "categorical",
    size=300,
    validation=shard(validation),
    process_group=distributed.group.WORLD,
)
if rank == 0:
    print(posterior.summary())
    print("network alone", sublace.evaluate(posterior, test, method="map"))
    print("posterior    ", sublace.evaluate(posterior, test))
distributed.destroy_process_group()
