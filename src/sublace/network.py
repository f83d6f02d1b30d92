"""Runs the user's model as in eval mode, and hands it back as it was."""

import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy

from sublace.data.batch import leaves
from sublace.errors import SublaceError

Forward = Callable[[Any, Any], Any]

# Two threads that borrowed one model at once would each restore the other's changes.
_BORROWING = threading.RLock()
# The first run is on copies of the weights, to see whether it writes to them. A model over this
# size has only those of its own layer types copied, and only up to eight times as much.
_REHEARSAL_BYTES = 2**26


class Network:
    """A model, the way to call it, and the parameters that may be made random."""

    def __init__(self, model: nn.Module, forward: Forward | None = None) -> None:
        if not isinstance(model, nn.Module):
            raise SublaceError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
        self.model = model
        self.forward = forward
        self._bind()

    def rebind(self) -> None:
        """Follow a model whose parameters or modules were replaced by equal ones."""
        now = [*self.model.parameters(), *self.model.modules()]
        if list(map(id, now)) != list(map(id, [*self.parameters.values(), *self._modules])):
            self._bind()

    def _bind(self) -> None:
        model = self.model
        self.parameters: dict[str, Tensor] = dict(model.named_parameters())
        for name, parameter in self.parameters.items():
            _check_usable(name, parameter)
        self.differentiable = {
            name: parameter
            for name, parameter in self.parameters.items()
            if parameter.is_floating_point() or parameter.is_complex()
        }
        if not self.differentiable:
            raise SublaceError("The model has no floating-point parameters to be uncertain about.")
        trainable = {name: p for name, p in self.differentiable.items() if p.requires_grad}
        self.candidates = trainable or self.differentiable
        self.input_dtype = max(self.differentiable.values(), key=Tensor.numel).dtype.to_real()
        self._modules = list(model.modules())
        _warn_of_custom_eval(self._modules)
        self._recurrent = any(isinstance(module, nn.RNNBase) for module in self._modules)
        # Private copies of the weights that the model's own forward pass writes to.
        self._overwritten = {
            module.weight: module.weight.detach().clone()
            for module in self._modules
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
        }
        self._suspects = _suspects(self._modules)

    @property
    def device(self) -> torch.device:
        return next(iter(self.candidates.values())).device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of Jacobians and results: the model's, and at least float32."""
        return torch.promote_types(self.input_dtype, torch.float32)

    def aliases(self) -> dict[str, list[str]]:
        """Every name of each parameter: a tied one has several."""
        names: dict[Tensor, list[str]] = {}
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        return {group[0]: group for group in names.values()}

    def __call__(
        self,
        inputs: Any,
        tracked: Collection[str] = (),
        weights: Mapping[str, Tensor] | None = None,
    ) -> Tensor:
        """The output, with a graph back to the `tracked` parameters, and other `weights` if any."""
        if self._suspects:
            return self._rehearse(inputs, tracked, weights)
        with self.borrowed(tracked, weights), torch.enable_grad():
            return self.as_it_is(inputs)

    def as_it_is(self, inputs: Any) -> Tensor:
        """The output of the model in whatever mode it is in, and with no care for its state."""
        if self.forward is not None:
            result = self.forward(self.model, inputs)
        elif isinstance(inputs, Mapping):
            result = self.model(**inputs)
        elif type(inputs) in (tuple, list):
            result = self.model(*inputs)
        else:
            result = self.model(inputs)
        output = getattr(result, "logits", result)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(output).__name__
            raise SublaceError(
                f"The model returned a {found}, not a floating-point tensor or an object with "
                ".logits. Pass forward=lambda model, inputs: ... to pick the output."
            )
        return output

    def _rehearse(
        self, inputs: Any, tracked: Collection[str], weights: Mapping[str, Tensor] | None
    ) -> Tensor:
        """Run on copies, and keep those that changed, as a masked layer's weight does."""
        known = set(self._overwritten)
        suspects, self._suspects = self._suspects, set()
        self._overwritten |= {
            parameter: parameter.detach().clone() for parameter in suspects - known
        }
        try:
            self(inputs)
        except BaseException:
            self._suspects = suspects
            raise
        finally:
            self._overwritten = {
                parameter: copy
                for parameter, copy in self._overwritten.items()
                if parameter in known or not torch.equal(parameter, copy)
            }
        return self(inputs, tracked, weights)

    @contextmanager
    def borrowed(
        self, tracked: Collection[str] = (), weights: Mapping[str, Tensor] | None = None
    ) -> Iterator[None]:
        """Put the model in the state that one pass needs, and undo that however the pass ends.

        A copy of the model would be simpler, but hooks and closures would go on pointing at the
        original. No tensor of the model is written to.
        """
        with _BORROWING, ExitStack() as undo:
            for module in self._modules:
                _borrow_module(module, undo)
            for name, parameter in self.differentiable.items():
                undo.callback(parameter.requires_grad_, parameter.requires_grad)
                parameter.requires_grad_(name in tracked)
                if hooks := parameter._backward_hooks:  # they alter gradients, for training
                    undo.callback(hooks.update, dict(hooks))
                    hooks.clear()
            for parameter, copy in self._overwritten.items():
                undo.callback(self._put_back, parameter, parameter.data)
                parameter.data = copy.to(parameter.device)
            for name, value in (weights or {}).items():
                if name in self.parameters:
                    _set(self.parameters[name], "data", value, undo)
                else:  # a buffer, which is a copy by now
                    self.model.get_buffer(name).copy_(value)
            # Fused attention and recurrent kernels hide their matrix products, and some have no
            # backward pass in eval mode.
            backends: Any = torch.backends
            undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
            backends.mha.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:  # a compiled graph is one opaque node
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            if self._recurrent:
                _set(backends.cudnn, "enabled", False, undo)
                _set(backends.mkldnn, "enabled", False, undo)
            yield

    @contextmanager
    def borrowed_for_second_order(self, tracked: Collection[str]) -> Iterator[None]:
        """Borrowed for second derivatives, which the fused attention kernels do not have."""
        with sdpa_kernel(SDPBackend.MATH), self.borrowed(tracked):
            yield

    def _put_back(self, parameter: Tensor, original: Tensor) -> None:
        self._overwritten[parameter], parameter.data = parameter.data, original


def copy_of(model: nn.Module) -> nn.Module:
    """A model whose weights may be changed."""
    # deepcopy refuses a tensor with a graph, such as the weight that weight_norm last computed.
    stored = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in stored if isinstance(t, Tensor) and not t.is_leaf}
    try:
        return deepcopy(model, memo)
    except (RuntimeError, TypeError) as error:
        raise SublaceError(
            f"This needs a copy of the model, and copy.deepcopy fails on it: {error}"
        ) from error


def _borrow_module(module: nn.Module, undo: ExitStack) -> None:
    # Not module.eval(), which some models override to merge or rewrite their weights.
    if module.training:
        _set(module, "training", False, undo)
    buffers: Any = module._buffers
    copies = {name: None if value is None else value.clone() for name, value in buffers.items()}
    for name, copy in copies.items():
        undo.callback(buffers.__setitem__, name, buffers[name])
        buffers[name] = copy
    undo.callback(_forget_tensors, module, dict(vars(module)), copies)


def _forget_tensors(
    module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Tensor | None]
) -> None:
    """Undo a pass in which the module stored tensors on itself, as weight_norm and caches do.

    All its attributes go back together, since some may describe others, like a cache's length.
    """
    state = vars(module)
    changed = [value for name, value in state.items() if attributes.get(name) is not value]
    added = [name for name, _ in module._buffers.items() if name not in buffers]
    rebound = any(buffers.get(name) is not value for name, value in module._buffers.items())
    if rebound or any(isinstance(leaf, Tensor) for leaf in leaves(changed)):
        for name in added:
            delattr(module, name)
        for name in state.keys() - attributes.keys():
            del state[name]
        state.update(attributes)


def _set(owner: object, name: str, value: object, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _suspects(modules: list[nn.Module]) -> set[Tensor]:
    """The parameters to copy for the rehearsal."""
    every: set[Tensor] = set(modules[0].parameters())
    if sum(parameter.nbytes for parameter in every) <= _REHEARSAL_BYTES:
        return every
    custom = (module for module in modules if not type(module).__module__.startswith("torch."))
    own: set[Tensor] = {p for module in custom for p in module.parameters(recurse=False)}
    return own if sum(parameter.nbytes for parameter in own) <= 8 * _REHEARSAL_BYTES else set()


def _warn_of_custom_eval(modules: list[nn.Module]) -> None:
    for kind in {type(module) for module in modules if module.training}:
        packages = {method.__module__.partition(".")[0] for method in (kind.train, kind.eval)}
        if packages - {"torch", "transformers", "peft"}:
            warnings.warn(
                f"{kind.__name__} is in train mode and has its own train() or eval(), which is not "
                "called, since it might change the model. If it matters, call model.eval() first.",
                stacklevel=1,
            )


def _check_usable(name: str, parameter: Tensor) -> None:
    if is_lazy(parameter) or parameter.is_meta:
        raise SublaceError(f"The parameter {name!r} has no values yet. Pass a trained model.")
    if parameter.is_inference():
        raise SublaceError(
            f"The parameter {name!r} was created under torch.inference_mode() and cannot be "
            "differentiated. Build or load the model outside that block."
        )
    values = parameter.detach()
    # The sum is the quick test, but in half precision it can overflow by itself.
    if not values.sum().isfinite() and not values.isfinite().all():
        raise SublaceError(f"The parameter {name!r} holds NaN or infinity. Train it again.")
