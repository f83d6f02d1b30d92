"""A Lightning callback that fits a posterior. It needs the `lightning` extra."""

from functools import partial
from os import PathLike
from typing import Any

from torch.utils.data import DistributedSampler

from sublace.base.errors import SublaceError, import_extra
from sublace.integrations.training import Chained, Method, Recipe, read_once
from sublace.likelihoods import LikelihoodLike
from sublace.likelihoods.predictive import NotOfferedError
from sublace.methods.laplace import laplace
from sublace.posteriors.posterior import Posterior

import_extra("lightning", "lightning")

from lightning.fabric.utilities.distributed import DistributedSamplerWrapper  # noqa: E402
from lightning.pytorch import Callback, LightningModule, Trainer  # noqa: E402
from lightning.pytorch.utilities import CombinedLoader  # noqa: E402
from lightning.pytorch.utilities.model_helpers import is_overridden  # noqa: E402

__all__ = ["FitPosterior"]

_BATCH_HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"


class FitPosterior(Callback):  # type: ignore[misc]
    """A callback that fits a posterior to the module when training ends.

    It fits to the whole of the trainer's training loader, and calibrates on any validation loaders.
    Each batch first goes through any hooks such as `on_after_batch_transfer`. Under DDP each rank
    reads its share, and all get the same posterior.

    Args:
        likelihood: As for `laplace`.
        method: The function that fits it, such as `laplace`, `subnetwork` or `swag`.
        path: Where to save the posterior, if anywhere. A strategy that spawns its processes hands
            it back in no other way.
        **options: The method's other keywords. `validation` takes the place of the trainer's
            loaders, and may be None.

    Raises:
        SublaceError: If the method does not take the options. When training starts, if there are
            several training loaders, or the module has no `forward` and none was given.

    Examples:
        >>> from lightning import Trainer
        >>> from sublace.integrations.lightning import FitPosterior
        >>> callback = FitPosterior("categorical", subset="last_layer")
        >>> trainer = Trainer(callbacks=[callback], logger=False, enable_checkpointing=False)
    """

    def __init__(
        self,
        likelihood: LikelihoodLike,
        *,
        method: Method = laplace,
        path: str | PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._recipe, self._path = Recipe(method, likelihood, options), path
        self._posterior: Posterior | None = None

    @property
    def posterior(self) -> Posterior:
        """The posterior at the weights with which training ended."""
        if self._posterior is None:
            raise NotOfferedError(
                "FitPosterior has no posterior, since training has not ended in this process. Call "
                "trainer.fit first. If its strategy spawns processes, pass path= and load that."
            )
        return self._posterior

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse before training what would otherwise fail after it."""
        self._posterior = None
        self._recipe.check_processes(trainer.world_size)
        if (count := len(CombinedLoader(trainer.train_dataloader).flattened)) != 1:
            raise SublaceError(
                f"The trainer has {count} training loaders, and only its training_step knows how "
                "they combine. Leave out FitPosterior, and call sublace.laplace after training."
            )
        if not (is_overridden("forward", pl_module) or self._recipe.options.get("forward")):
            raise SublaceError(
                f"{type(pl_module).__name__} has no forward. Define one, or give FitPosterior "
                "forward=lambda module, inputs: ..."
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Fit the posterior, and save it if there is a path."""
        data = _read(trainer, trainer.train_dataloader)
        validation = _read(trainer, trainer.val_dataloaders) if trainer.enable_validation else None
        self._posterior = self._recipe.fit(pl_module, data, validation, trainer.world_size)
        if self._path is not None:
            if trainer.is_global_zero:
                self._posterior.save(self._path)
            trainer.strategy.barrier()


def _read(trainer: Any, collection: Any) -> Any:
    """Return the batches of a collection of loaders as the module's steps get them, or None."""
    loaders = [_own_share(e) for e in CombinedLoader(collection).flattened if e is not None]
    owners = [each for each in (trainer.datamodule, trainer.lightning_module) if each is not None]
    hooked = any(is_overridden(hook, owner) for hook in _BATCH_HOOKS for owner in owners)
    if len(loaders) < 2 and not hooked:
        return next(iter(loaders), None)
    return Chained(loaders, partial(_apply_hooks, trainer, owners))


def _own_share(loader: Any) -> Any:
    """Return a loader of this rank's examples, without the repeats that even out the ranks."""
    batches = getattr(loader, "batch_sampler", None) or loader
    sampler: Any = getattr(batches, "sampler", None)
    if type(sampler) not in (DistributedSampler, DistributedSamplerWrapper):
        return loader
    indices = list(range(len(sampler.dataset)))
    if type(sampler) is DistributedSamplerWrapper:  # whose dataset is the user's own sampler
        indices = sorted(sampler.dataset[place] for place in indices)
    size = getattr(batches, "batch_size", 1)
    return read_once(loader, size, indices[sampler.rank :: sampler.num_replicas])


def _apply_hooks(trainer: Trainer, owners: list[Any], batch: Any, number: int) -> Any:
    """Do to a batch of loader `number` what the trainer does before a step."""
    first = _BATCH_HOOKS[0]
    if owner := next((each for each in owners if is_overridden(first, each)), None):
        batch = getattr(owner, first)(batch, number)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=number)
