"""Runs the user's model as in eval mode, through a twin that leaves the model itself alone."""

import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sublace.base.errors import SublaceError
from sublace.base.isolation import default_device_for_model
from sublace.base.randomness import own_draws, seeded
from sublace.data.batch import clone_leaves, map_leaves
from sublace.data.pairs import are_pairs, flatten_pairs
from sublace.model.borrowing import (
    BORROWING,
    borrow_modules,
    set_until_undone,
    track_only,
    unfused_attention,
)
from sublace.model.calling import plan_call
from sublace.model.checks import check_parameters, warn_of_custom_eval
from sublace.model.results import ResultReader
from sublace.model.snapshot import Snapshot
from sublace.model.twin import (
    Watch,
    alias_parameters,
    can_have_twin,
    catch_stored_tensors,
    make_twin,
    reaches_model,
    share,
)
from sublace.model.wrappers import find_frozen_adapter, strip_wrappers

Forward = Callable[[Any, Any], Any]
"""The user's own way to call a model, as `forward(model, inputs)`."""
Names = Collection[str]
"""The names of some parameters."""
Weights = Mapping[str, Tensor]
"""Values for some parameters and buffers, by name."""

# The first run is on copies of the weights, to see whether it writes to them. A model over this
# size has only those of its own layer types copied, and only up to eight times as much.
_REHEARSAL_BYTES = 2**26


class Network:
    """A model, the way to call it, and the parameters that may be made random.

    What runs is a twin of the model. A model that reaches itself through a closure, or is compiled
    by TorchScript, has none: it is borrowed for each pass and then put back as it was.

    Args:
        forms: What the likelihood takes besides its own outputs, as for `ResultReader`.
        private: Whether the model is a copy of our own, which needs no twin.

    Attributes:
        model: The user's model.
        running: The module that runs, whose parameters have the same names.
        caller: The way to call that module, which is the user's `forward` if there is one.
        parameters: Every parameter of that module, by name.
        differentiable: The parameters that are floating-point or complex.
        candidates: The parameters that may be made random. They are the differentiable ones
            that require gradients. If none does, they are those of a PEFT adapter, or else all.
        input_dtype: The real dtype of the largest differentiable parameter.
        lock: Held by a thread that needs the parameters to keep their trained values between
            passes, since another's pass may put a draw in their place.
        last_check: The fingerprint that the model was last seen to match, and a snapshot from then.
    """

    last_check: tuple[object, Snapshot | None] = None, None

    def __init__(
        self,
        model: nn.Module,
        forward: Forward | None = None,
        forms: tuple[str, ...] = (),
        private: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise SublaceError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self.model, self.forward, self._private = model, forward, private
        self.results, self.lock = ResultReader(forms), threading.RLock()
        with torch.inference_mode(False):
            self._bind(not private and can_have_twin(model))

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "forward": self.forward, "results": self.results}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Network.__init__(self, state["model"], state["forward"])
        self.results = state.get("results", self.results)  # which the first release lacked

    def rebind(self) -> None:
        """Follow the model's present modules, parameters and attributes."""
        with BORROWING:
            if self._identify() != self._identity:
                self._bind(not self._private and can_have_twin(self.model))
            elif self._aliases:
                for parameter, alias in self._aliases.items():
                    alias.data = share(parameter)
                self.running = make_twin(self.model, self._aliases)
                self._modules = list(self.running.modules())

    def _identify(self) -> list[object]:
        """Return a key that changes when a module, a hook or a parameter is replaced or cast."""
        parameters = ((id(p), p.device, p.dtype) for p in self.model.parameters())
        modules = ((id(m), *m._forward_hooks, *m._forward_pre_hooks) for m in self.model.modules())
        return [*parameters, *modules]

    def _bind(self, twin: bool) -> None:
        """Check the parameters, make a `twin` if asked, and note the modules that need care."""
        check_parameters(self.model)
        self.last_check = None, None
        self._identity, self._held = self._identify(), list(self.model.modules())
        self._aliases = alias_parameters(self.model) if twin else {}
        model = make_twin(self.model, self._aliases) if twin else strip_wrappers(self.model)
        self.running = self.model if self._private else model
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        self.differentiable = {
            name: parameter
            for name, parameter in self.parameters.items()
            if parameter.is_floating_point() or parameter.is_complex()
        }
        if not self.differentiable:
            raise SublaceError("The model has no floating-point parameters to be uncertain about.")
        trainable = {name: p for name, p in self.differentiable.items() if p.requires_grad}
        if adapter := find_frozen_adapter(self.model):
            trainable = {name: p for name, p in self.differentiable.items() if name in adapter}
        self.candidates = trainable or self.differentiable
        self.input_dtype = max(self.differentiable.values(), key=Tensor.numel).dtype.to_real()
        self._modules = list(self.running.modules())
        self.caller = self.forward or plan_call(self.model)
        warn_of_custom_eval(self._held)
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in self._modules)
        # Private copies of the weights that the model's own forward pass writes to.
        self._overwritten = {
            module.weight: module.weight.detach().clone()
            for module in self._modules
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }
        self._rehearsed = False

    @property
    def device(self) -> torch.device:
        """The device of the first candidate parameter."""
        return next(iter(self.candidates.values())).device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of Jacobians and results: the model's, and at least float32."""
        return torch.promote_types(self.input_dtype, torch.float32)

    def aliases(self) -> dict[str, list[str]]:
        """Return all the names of each parameter, under its first. A tied one has several."""
        names: dict[Tensor, list[str]] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        return {group[0]: group for group in names.values()}

    def __call__(self, inputs: Any, tracked: Names = (), weights: Weights | None = None) -> Tensor:
        """Return the output in eval mode, and leave the model as it was.

        The output has a graph back to the `tracked` parameters. Any `weights` stand in for the
        parameters or buffers of those names during this pass.
        """
        self.rehearse(inputs)
        with self.borrowed(tracked, weights), torch.enable_grad():
            return self.run_unguarded(inputs)

    def run_unguarded(self, inputs: Any) -> Tensor:
        """Return the output in whatever mode the module is in, without protecting its state."""
        if not are_pairs(inputs):
            return self.results(partial(self.call, inputs))
        rewards = self.results(partial(self.call, flatten_pairs(inputs)))
        if rewards.shape[1:].numel() != 1:
            raise SublaceError(
                f"The model's output for one input has shape {tuple(rewards.shape[1:])}, but "
                "preferences need one reward. Pick it with forward=."
            )
        return rewards.reshape(-1, 2)

    def call(self, inputs: Any) -> Any:
        """Return whatever the module returns for these inputs, without protecting its state."""
        with default_device_for_model(self.device):
            return self.caller(self.running, inputs)

    def rehearse(self, inputs: Any) -> None:
        """Find out, once, if the twin can stand for the model and which weights it writes to."""
        if self._rehearsed:
            return
        with BORROWING, torch.enable_grad():
            inputs = map_leaves(lambda x: x.detach() if isinstance(x, Tensor) else x, inputs)
            if self._aliases:
                with suppress(Exception):  # which the model raises below, unless the twin caused it
                    self._rehearsed = self._try_twin(inputs)
            if not self._rehearsed:
                before = dict(vars(self))
                try:
                    if self._aliases:
                        self._bind(twin=False)
                    self._find_overwritten(inputs)
                except BaseException:
                    vars(self).update(before)
                    raise
            self._rehearsed = True

    def _try_twin(self, inputs: Any) -> bool:
        """Run the twin, and say whether its output owed nothing to the model itself."""
        if reaches_model(self.running, self.model):
            return False
        training, watch = any(module.training for module in self._held), Watch(self.model)
        drawing: Any = own_draws() if training else nullcontext([])
        with catch_stored_tensors(self.model) as changed, seeded(0), drawing as draws:
            output = self._find_overwritten(inputs, watch)
        return not (output.requires_grad or changed or (training and (draws or watch.read_buffers)))

    def _find_overwritten(self, inputs: Any, watch: Watch | None = None) -> Tensor:
        """Run on copies of the weights, note which ones the pass writes to, and return the output.

        Copies that change, as a masked layer's weight does, stand in for the originals from now on.
        """
        known = set(self._overwritten)
        suspects = _choose_rehearsed(self._modules) - known
        self._overwritten = self._overwritten | {w: w.detach().clone() for w in suspects}
        try:
            with self.borrowed(), watch or nullcontext():
                return self.run_unguarded(clone_leaves(inputs))
        finally:
            self._overwritten = {
                parameter: copy
                for parameter, copy in self._overwritten.items()
                if parameter in known or not torch.equal(parameter, copy)
            }

    @contextmanager
    def borrowed(self, tracked: Names = (), weights: Weights | None = None) -> Iterator[None]:
        """Put the module in the state that one pass needs, and undo that however the block ends.

        It is in eval mode, only the `tracked` parameters require gradients, and `weights` stand in
        for the tensors of those names. No tensor of the model is written to.
        """
        with BORROWING, ExitStack() as undo:
            borrow_modules(self._modules, undo)
            track_only(self.differentiable, tracked, undo)
            for parameter, copy in self._overwritten.items():
                undo.callback(self._restore_data, parameter, parameter.data)
                parameter.data = copy.to(parameter.device)
            for name, value in (weights or {}).items():
                if name in self.parameters:
                    set_until_undone(self.parameters[name], "data", value, undo)
                else:  # a buffer, which is a copy by now
                    self.running.get_buffer(name).copy_(value)
            # Fused attention and recurrent kernels hide their matrix products, and some have no
            # backward pass in eval mode.
            backends: Any = torch.backends
            undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
            backends.mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:  # a compiled graph is one opaque node
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            if self._recurrent:
                set_until_undone(backends.cudnn, "enabled", False, undo)
                set_until_undone(backends.mkldnn, "enabled", False, undo)
            yield

    @contextmanager
    def borrowed_for_second_order(self, tracked: Names) -> Iterator[None]:
        """Act as `borrowed`, and avoid the fused attention that has no second derivatives."""
        with unfused_attention(), self.borrowed(tracked):
            yield

    def _restore_data(self, parameter: Tensor, original: Tensor) -> None:
        """Give a parameter its `original` data back, and keep the copy that the pass wrote to."""
        self._overwritten[parameter], parameter.data = parameter.data, original


def copy_model(model: nn.Module) -> nn.Module:
    """Return a deep copy of the model, whose weights may be changed."""
    # deepcopy refuses a tensor with a graph, such as the weight that weight_norm last computed.
    stored = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in stored if isinstance(t, Tensor) and not t.is_leaf}
    try:
        # A copy of the distributed wrapper would wait for the other ranks.
        distributed = any(isinstance(each, DistributedDataParallel) for each in model.modules())
        return deepcopy(strip_wrappers(model) if distributed else model, memo)
    except (RuntimeError, TypeError) as error:
        raise SublaceError(
            f"This needs a copy of the model, and copy.deepcopy fails on it: {error}"
        ) from error


def _choose_rehearsed(modules: list[nn.Module]) -> set[Tensor]:
    """Return the parameters to copy for the first run, which shows whether it writes to them.

    They are all those of a small model. Of a large one they are only those of layer types from
    outside torch, or none if even these are too large.
    """
    every: set[Tensor] = set(modules[0].parameters())
    if sum(parameter.nbytes for parameter in every) <= _REHEARSAL_BYTES:
        return every
    custom = (module for module in modules if not type(module).__module__.startswith("torch."))
    own: set[Tensor] = {p for module in custom for p in module.parameters(recurse=False)}
    return own if sum(parameter.nbytes for parameter in own) <= 8 * _REHEARSAL_BYTES else set()
