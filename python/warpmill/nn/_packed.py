"""Weights that are packed in memory, and have a checkpoint's tensors in a state dict."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from warpmill._linear import linear
from warpmill._pack import Packed, Unpacked
from warpmill.checkpoints import join, narrow, stack

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable


class Layout(NamedTuple):
    """A reader with its inverse, and the names of one matrix's tensors."""

    read: Callable[..., Any]
    write: Callable[..., dict[str, Tensor]]
    marker: str  # No other matrix has this tensor.
    large: tuple[str, ...]  # These are packed. The others are kept as they came.
    small: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()


class PackedWeight(nn.Module):
    """Stands where a module's weight stood. It is no tensor, so that no code can take its bytes for values.

    `stems` begin the keys of each expert's matrices, within that module. Its own are joined, and then stacked if
    `stacks` is set.
    """

    bytes: Tensor
    like: Tensor

    def __init__(
        self, layout: Layout, stems: list[list[str]], stacks: bool, tensors: dict[str, Any], like: Tensor
    ) -> None:
        super().__init__()
        self.layout, self.stems, self.stacks = layout, stems, stacks
        self.register_buffer("like", like.new_empty(0), persistent=False)  # It follows the model's type.
        self.register_buffer("bytes", None, persistent=False)
        self.take(*self.read(tensors, like.device))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.packed().shape

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype

    @property
    def device(self) -> torch.device:
        return self.bytes.device

    def extra_repr(self) -> str:
        return f"{self.packed().format}, {list(self.shape)}"

    def packed(self) -> Packed:
        return Packed(self.bytes, *self.description)

    def read(self, tensors: dict[str, Any], device: torch.device) -> tuple[Packed, dict[str, Any]]:
        """Also each key's small tensor, or its large one's type. A value may be a slice of a file, not yet read."""
        layout, entries = self.layout, {}

        def matrix(stem: str) -> Any:
            names = (*layout.large, *layout.small, *layout.unread)
            own = {name: tensors[stem + name][...].detach() for name in names if stem + name in tensors}
            for name, tensor in own.items():
                entries[stem + name] = tensor.dtype if name in layout.large else tensor.to("cpu", copy=True)
            return layout.read(**{name: own[name].to(device) for name in own if name not in layout.unread})

        return self.assemble([*map(matrix, stems)] for stems in self.stems), entries

    def assemble(self, experts: Iterable[list[Unpacked]]) -> Any:
        return (stack(join(*matrices) for matrices in experts) if self.stacks else next(iter(experts))[0]).pack()

    def take(self, packed: Packed, entries: dict[str, Any]) -> None:
        """In place if it can be, so that CUDA graphs stay valid."""
        description = tuple(getattr(packed, field.name) for field in dataclasses.fields(packed)[1:])
        old = self.bytes
        if old is not None and (description, packed.device) == (self.description, old.device):
            with torch.inference_mode(old.is_inference()):
                old.copy_(packed.data)
        else:
            self.bytes = packed.data
        self.description: tuple[Any, ...] = description
        self.entries = entries

    def large_tensors(self) -> dict[str, Tensor]:
        packed, state = self.packed(), {}
        for expert, stems in enumerate(self.stems):
            joined, rows = (packed[expert] if self.stacks else packed).unpack(), packed.shape[-2] // len(stems)
            for place, stem in enumerate(stems):
                divisor = self.entries.get(stem + "weight_global_scale")
                given = {} if divisor is None else {"weight_global_scale": divisor.to(packed.device)}
                for name, tensor in self.layout.write(narrow(joined, -2, place * rows, rows), **given).items():
                    if isinstance(dtype := self.entries.get(stem + name), torch.dtype):
                        state[stem + name] = tensor.view(dtype).to("cpu", copy=True).contiguous()
        return state

    def tensors(self) -> dict[str, Tensor]:
        """Copies on the CPU, as a second model may not fit on the GPU."""
        state = self.large_tensors()
        return {key: state[key] if key in state else kept.clone() for key, kept in self.entries.items()}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        owner = prefix[: prefix.rfind(".", 0, -1) + 1]
        destination.update({owner + key: tensor for key, tensor in self.tensors().items()})

    def load(self, given: dict[str, Tensor], assigns: bool) -> None:
        """The shards of a checkpoint are loaded one by one, and may each hold a part."""
        tensors = given if len(given) == len(self.entries) else self.tensors() | given
        packed, entries = self.read(tensors, next(iter(given.values())).device if assigns else self.device)
        if packed.shape != self.shape:
            raise ValueError(f"the weights have shape {list(packed.shape)}: they must have {list(self.shape)}")
        self.take(packed, entries)


def _before_loading(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    metadata: dict[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    """A weight's keys are its owner's, so torch would not show them to it."""
    for name, weight in module.named_children():
        if isinstance(weight, PackedWeight):
            given = {key: state.pop(prefix + key) for key in weight.entries if prefix + key in state}
            missing += [prefix + key for key in weight.entries if key not in given]
            try:
                if given:
                    weight.load(given, bool(metadata.get("assign_to_params_buffers")))
            except (TypeError, ValueError, NotImplementedError) as error:
                errors.append(f"{prefix}{name}: {error}")


def attach(module: nn.Module, name: str, weight: PackedWeight) -> None:
    """In the place of the parameter of that name."""
    if not any(isinstance(child, PackedWeight) for child in module.children()):
        module._register_load_state_dict_pre_hook(_before_loading, with_module=True)
    delattr(module, name)
    module.add_module(name, weight)


class PackedLinear(nn.Linear):
    weight: Any

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight.packed(), self.bias)
