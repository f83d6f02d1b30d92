"""The Lightning callback equals the plain call."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler, TensorDataset

import sublace
from sublace import SublaceError

lightning = pytest.importorskip("lightning")

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper  # noqa: E402

from sublace.integrations.lightning import FitPosterior, _own_share  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning.*")


class Steps(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Dropout(0.1), nn.Linear(4, 3))

    def training_step(self, batch, *_):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, *_):
        return None

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


class Classifier(Steps):
    def forward(self, x):
        return self.net(x)


def loader(count, **options):
    x = torch.randn(count, 2)
    return DataLoader(TensorDataset(x, (x > 0).sum(1)), 8, **options)


def fit(module, callback, *loaders, **options):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[callback], **quiet)
    trainer.fit(module, *loaders, **options)
    return callback.posterior


@pytest.mark.parametrize("method", [sublace.laplace, sublace.subnetwork])
def test_it_equals_the_plain_call(method, tmp_path):
    module, train, validation = Classifier(), loader(30, shuffle=True), loader(16)
    options = {"size": 5} if method is sublace.subnetwork else {}
    callback = FitPosterior("categorical", method=method, path=tmp_path / "file", **options)
    posterior = fit(module, callback, train, validation)
    plain = method(module, train, "categorical", validation=validation, **options)
    x = torch.randn(5, 2)
    for each in posterior, sublace.load(tmp_path / "file", module):
        assert torch.equal(each.predict(x).probs, plain.predict(x).probs)


def test_a_data_module_with_hooks_and_two_validation_loaders():
    train, held_out = loader(30), [loader(8), loader(8)]

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return train

        def val_dataloader(self):
            return held_out

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + 1, batch[1]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * 2, batch[1]

    module, forward = Steps(), lambda module, x: module.net(x)
    posterior = fit(module, FitPosterior("categorical", forward=forward), datamodule=Data())
    data, validation = (
        [((x + 1) * 2, y) for each in loaders for x, y in each] for loaders in ([train], held_out)
    )
    plain = sublace.laplace(module, data, "categorical", validation=validation, forward=forward)
    x = torch.randn(5, 2)
    torch.testing.assert_close(posterior.predict(x).probs, plain.predict(x).probs)


@pytest.mark.parametrize("chosen", [range(11), [1, 4, 5, 7, 10]])
def test_the_ranks_read_each_example_once(chosen):
    dataset, seen = list(range(11)), []
    for rank in range(3):
        sampler = DistributedSampler(dataset, 3, rank)
        if len(chosen) < 11:
            sampler = DistributedSamplerWrapper(SubsetRandomSampler(chosen), 3, rank)
        seen += _own_share(DataLoader(dataset, 3, sampler=sampler, drop_last=True))
    assert sorted(torch.cat(seen).tolist()) == list(chosen)


def test_mistakes_are_refused_before_training():
    with pytest.raises(SublaceError, match="'subsets'"):
        FitPosterior("categorical", subsets="all")
    callback = FitPosterior("categorical")
    with pytest.raises(SublaceError, match="training has not ended"):
        _ = callback.posterior
    with pytest.raises(SublaceError, match="Steps has no forward"):
        fit(Steps(), callback, loader(8))
    with pytest.raises(SublaceError, match="2 training loaders"):
        fit(Classifier(), callback, [loader(8), loader(8)])
    callback = FitPosterior("categorical", method=sublace.mcmc)
    with pytest.raises(SublaceError, match="no process_group"):
        callback.on_train_start(SimpleNamespace(world_size=2), Classifier())


def test_observed_targets_pass_through_the_trainer():
    class Weighted(Classifier):
        def training_step(self, batch, *_):
            return super().training_step((batch[0], batch[1].values))

    module, (x, y) = Weighted(), loader(20).dataset.tensors
    data = x, sublace.Observed(y, weight=torch.rand(20))
    callback = FitPosterior("categorical", prior_precision=1.0)
    posterior = fit(module, callback, DataLoader(TensorDataset(*data), 8))
    plain = sublace.laplace(module, data, "categorical", prior_precision=1.0)
    torch.testing.assert_close(posterior.precision(), plain.precision(), atol=1e-4, rtol=0)
