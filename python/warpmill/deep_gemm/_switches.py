"""DeepGEMM's switches hold for the whole process. Here they reach only this package's calls."""

from __future__ import annotations

from warpmill._types import BATCH_INVARIANT, NO_PDL, SCALE_BLOCK, Options


class Switches:
    options: Options = (0, None, None, None)
    bf16_options: Options = (BATCH_INVARIANT, None, None, None)
    alignment = SCALE_BLOCK
    tc_util = 100


def _set(pdl: bool, sms: int | None, is_deterministic: bool) -> None:
    flags = 0 if pdl else NO_PDL
    inquiry = Switches.options[3]
    Switches.options = (flags, sms, None, inquiry)
    Switches.bf16_options = (flags | (BATCH_INVARIANT if is_deterministic else 0), sms, None, inquiry)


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


def set_compile_mode(new_compile_mode: int) -> None:
    """In mode 1, the GEMMs and the logits put their kernels in the disk cache and run nothing."""
    if new_compile_mode not in (0, 1):
        raise ValueError(f"new_compile_mode is {new_compile_mode!r}: it must be 0 or 1")
    inquiry = (True, None, None) if new_compile_mode else None
    Switches.options, Switches.bf16_options = (*Switches.options[:3], inquiry), (*Switches.bf16_options[:3], inquiry)


def get_compile_mode() -> int:
    return int(Switches.options[3] is not None)


def set_tc_util(new_tc_util: int) -> None:
    """Only remembered: no kernel holds its tensor cores back."""
    if not 0 <= new_tc_util <= 100:
        raise ValueError(f"new_tc_util is {new_tc_util!r}: it must be from 0 to 100")
    Switches.tc_util = new_tc_util or 100


def get_tc_util() -> int:
    return Switches.tc_util


def set_ignore_compile_dims(new_value: bool) -> None:
    """Sizes are never compiled in, whatever this says."""
