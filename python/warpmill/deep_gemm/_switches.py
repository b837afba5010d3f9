"""DeepGEMM's switches hold for the whole process. Here they reach only this package's calls."""

from __future__ import annotations

from warpmill._types import BATCH_INVARIANT, NO_PDL, Options


class Switches:
    options: Options = (0, None, None, None)
    bf16_options: Options = (BATCH_INVARIANT, None, None, None)


def _set(pdl: bool, sms: int | None, is_deterministic: bool) -> None:
    flags = 0 if pdl else NO_PDL
    Switches.options = (flags, sms, None, None)
    Switches.bf16_options = (flags | (BATCH_INVARIANT if is_deterministic else 0), sms, None, None)


def set_pdl(new_enable_pdl: bool) -> None:
    """Turns programmatic dependent launch on or off. It starts on, and never changes a result."""
    _set(new_enable_pdl, Switches.options[1], get_deterministic_algorithms())


def get_pdl() -> bool:
    return not Switches.options[0] & NO_PDL


def set_num_sms(new_num_sms: int) -> None:
    """Limits later calls to this many SMs; 0 lifts the limit."""
    if not isinstance(new_num_sms, int) or new_num_sms < 0:
        raise ValueError(f"new_num_sms is {new_num_sms!r}: it must be a positive integer, or 0 for all")
    _set(get_pdl(), new_num_sms, get_deterministic_algorithms())


def get_num_sms() -> int:
    """The limit, or the current device's SM count if there is none."""
    import torch

    return Switches.options[1] or torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def use_deterministic_algorithms(enabled: bool) -> None:
    """Whether the BF16 calls are batch-invariant. They start so; without it, those with few tiles are faster."""
    _set(get_pdl(), Switches.options[1], enabled)


def get_deterministic_algorithms() -> bool:
    return bool(Switches.bf16_options[0] & BATCH_INVARIANT)
