"""``Module``: the base class of layers and models."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from nbops.autodiff.tensor import Tensor
from nbops.dtypes import accumulator, as_dtype, is_float
from nbops.nn import checkpoints
from nbops.runtime.devices import get_device

# The attributes under which PyTorch's DistributedDataParallel and compile keep a model.
_WRAPPERS = ("module", "_orig_mod")


class Module:
    """A layer or a model. Tensor attributes are its parameters and buffers, Modules its parts.

    A subclass defines ``forward``. Names are PyTorch's, such as ``layer1.0.conv1.weight``.
    """

    #: The Tensor attributes that are state, and not parameters.
    buffer_names: ClassVar[tuple[str, ...]] = ()
    #: The buffers that checkpoints leave out, as PyTorch's layer has no such state.
    _unsaved_names: ClassVar[tuple[str, ...]] = ()
    training = True

    def __setattr__(self, name: str, value: Any) -> None:
        held = value.values() if isinstance(value, dict) else value
        if isinstance(value, list | tuple | dict) and any(
            isinstance(item, Module | Tensor) for item in held
        ):
            raise TypeError(
                f"{name}: modules and Tensors in a {type(value).__name__} would not be trained or "
                "saved; use nn.ModuleList or nn.Sequential, or give each an attribute"
            )
        super().__setattr__(name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def _modules(self) -> Iterator[tuple[str, "Module"]]:
        """This module and all inside it, each once, with the prefix of its Tensors' names."""
        seen, waiting = set(), [("", self)]
        while waiting:
            prefix, module = waiting.pop()
            if id(module) not in seen:
                seen.add(id(module))
                yield prefix, module
                parts = reversed(vars(module).items())
                waiting += [(f"{prefix}{name}.", x) for name, x in parts if isinstance(x, Module)]

    def _tensors(self, buffers: bool) -> dict[str, Tensor]:
        """A Tensor that has several names goes by the first."""
        found: dict[int, tuple[str, Tensor]] = {}
        for prefix, module in self._modules():
            for name, value in vars(module).items():
                if isinstance(value, Tensor) and (name in module.buffer_names) == buffers:
                    found.setdefault(id(value), (prefix + name, value))
        return dict(found.values())

    def parameters(self) -> dict[str, Tensor]:
        """The Tensors to train, by name."""
        return self._tensors(buffers=False)

    def buffers(self) -> dict[str, Tensor]:
        """The running statistics and dropout's seeds, by name."""
        return self._tensors(buffers=True)

    def _saved(self) -> dict[str, Tensor]:
        unsaved = {prefix + name for prefix, x in self._modules() for name in x._unsaved_names}
        tensors = self.parameters() | self.buffers()
        return {name: tensor for name, tensor in tensors.items() if name not in unsaved}

    def snapshot(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The present ``params`` and ``state`` for ``functional_call``, off the tape."""
        return _detached(self.parameters()), _detached(self.buffers())

    def state_dict(self) -> dict[str, Tensor]:
        """The present parameters and buffers together. Training does not change them."""
        return _detached(self._saved())

    def load_state_dict(self, arrays: Mapping[str, Any], *, ignore: Iterable[str] = ()) -> Self:
        """Copy arrays in by name. If any does not fit, all are listed and nothing changes.

        ``ignore`` names Tensors or whole modules, such as ``"fc"``, to leave as they are.
        """
        return self._restore(checkpoints.Checkpoint(dict(arrays), {}), ignore)

    def load(self, source: checkpoints.Source, *, ignore: Iterable[str] = ()) -> Self:
        """Load safetensors files, or a hub model such as ``"timm/resnet18.a1_in1k"``."""
        return self._restore(checkpoints.read(source), ignore)

    def _restore(self, checkpoint: checkpoints.Checkpoint, ignore: Iterable[str]) -> Self:
        prefixes = tuple(f"{name}." for name in ([ignore] if isinstance(ignore, str) else ignore))

        def kept(named: Mapping[str, Any]) -> dict[str, Any]:
            return {
                name: value
                for name, value in named.items()
                if not f"{name}.".startswith(prefixes) and not name.endswith("num_batches_tracked")
            }

        tensors = kept(self._saved())
        tied = self._by_own_names(kept(checkpoint.tied))
        arrays = {name: array for name, array in tied.items() if name in tensors}
        arrays |= kept(self._by_own_names(kept(checkpoint.arrays)))
        checkpoints.restore(tensors, arrays, "the model")
        return self

    def _by_own_names(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """Without the wrappers' prefixes, and with one name for a Tensor that has several."""
        first_names = {id(x): name for name, x in (self.parameters() | self.buffers()).items()}
        renamed: dict[str, Any] = {}
        given_as: dict[str, str] = {}
        for name, array in arrays.items():
            bare, found = self._follow(name)
            own = first_names.get(id(found), bare)
            if own in renamed and not checkpoints.are_equal(renamed[own], array):
                raise ValueError(
                    f"{given_as[own]} and {name} differ, but are one Tensor of the model, "
                    "which is unchanged"
                )
            renamed[own], given_as[own] = array, name
        return renamed

    def _follow(self, name: str) -> tuple[str, Any]:
        """A dotted name less the wrappers that this model lacks, and what it then leads to."""
        parts: list[str] = []
        found: Any = self
        for part in name.split("."):
            members = vars(found) if isinstance(found, Module) else {}
            if part in members or part not in _WRAPPERS:
                parts.append(part)
                found = members.get(part)
        return ".".join(parts), found

    def save(self, path: checkpoints.Source) -> None:
        """Write a safetensors file that PyTorch can load too. It is replaced atomically."""
        checkpoints.save(path, self.state_dict())

    def train(self, mode: bool = True) -> Self:
        for _, module in self._modules():
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: str | None = None, *, dtype: Any = None) -> Self:
        """Move and convert the parameters and buffers in place. Their gradients are dropped.

        Running statistics stay at least float32, as a variance soon passes float16's range.
        """
        target = None if device is None else get_device(device)
        if dtype is not None and not is_float(as_dtype(dtype)):
            raise TypeError(f"dtype must be floating-point, got {as_dtype(dtype)}")
        statistics = {name for name in self.buffers() if "running_" in name.rpartition(".")[2]}
        for name, tensor in (self.parameters() | self.buffers()).items():
            wanted = as_dtype(dtype) if dtype is not None and is_float(tensor.dtype) else None
            if wanted is not None and name in statistics:
                wanted = accumulator(wanted)
            home, trained = target or tensor._device, tensor.requires_grad
            array = checkpoints.stored(
                tensor.numpy(), tensor.dtype if wanted is None else wanted, home
            )
            tensor._data, tensor._device, tensor._record = array, home, None
            tensor.requires_grad = trained
        return self


def _detached(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in tensors.items()}
