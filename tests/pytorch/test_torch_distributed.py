"""Two gloo processes under DistributedDataParallel take the steps of one process with the whole batch."""

import torch
from torch import distributed
from torch.distributions import Categorical
from torch.nn.parallel import DistributedDataParallel
from torch_helpers import batch, classify, mlp, weights

from acktr.torch import KFAC

OPTIONS = {
    "exact": {"estimation_mode": "exact", "decompose_every": 2, "decomposition_lag": 1},
    "measured": {"estimation_mode": "exact", "measure_kl": True},
    "sampled": {},
}


def train(model, part, options):
    optimizer = KFAC(model, **options)
    for step in range(6):
        x, y = (tensor[part] for tensor in batch(step))
        closure = (lambda x=x: Categorical(logits=model(x))) if "measure_kl" in options else None
        classify(optimizer, model, x, y, closure)
    return weights(model)


def replica(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    part = slice(rank, None, 2)
    results = {
        name: train(DistributedDataParallel(mlp()), part, options) for name, options in OPTIONS.items()
    }
    torch.save(results, folder / f"{rank}.pt")
    distributed.destroy_process_group()


def test_two_processes_take_the_steps_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(replica, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for name in ("exact", "measured"):
        torch.testing.assert_close(first[name], train(mlp(), slice(None), OPTIONS[name]))
