"""Each tensor of each operation in other strides: the result is the same, or the call is refused by name."""

import mmap
import re

import pytest
import torch
from operations import OPERATIONS, Call
from oracle import bits, ceil_div, relaid, same_bits

each_operation = pytest.mark.parametrize("name", OPERATIONS)
STATED_LIMITS = r"^(q|keys) has odd strides|^logits has stride|^(index|weight_index) has stride"
PACKED_LIMIT = r"^(b|w1|w2|packed) has .*: each packed matrix must be contiguous"
FAR = 2**32 + 2**20
MAP_NORESERVE = 0x4000


def assert_same_through(call, name, view):
    """`view` takes the place of the tensor of that name."""
    expected, own = call.run(), call.tensors[name]
    call.memory.copy_(call.before)
    try:
        for plan in call.plans(**{name: view}):
            call.memory.copy_(call.before)
            bits(view).copy_(bits(own))
            call.launch(plan, **{name: view})
            bits(own).copy_(bits(view))
            assert same_bits(call.memory, expected), f"{name} in strides {view.stride()}, plan {plan}"
    except (NotImplementedError, ValueError) as refusal:
        if not re.search(PACKED_LIMIT if isinstance(refusal, ValueError) else STATED_LIMITS, str(refusal)):
            raise
        assert same_bits(call.memory, call.before)


@each_operation
def test_sliced_transposed_and_misaligned(device, name):
    call = Call(name, device)
    for argument, tensor in call.tensors.items():
        for form in ["padded", "misaligned", "stepped", "transposed"][: 3 + (tensor.dim() > 1)]:
            order = sorted(range(tensor.dim()), key=lambda dim: -tensor.stride(dim))
            view = relaid(tensor.permute(order), form).permute([order.index(dim) for dim in range(tensor.dim())])
            assert_same_through(call, argument, view)
            if argument in call.outputs:
                bits(view).fill_(-1)
                assert (view.new_empty(0, dtype=torch.int8).set_(view.untyped_storage()) == -1).all(), argument


@each_operation
def test_inputs_with_a_stride_of_zero(device, name):
    for argument, tensor in Call(name, "cpu").tensors.items():
        for dim in range(tensor.dim() if tensor.is_floating_point() and not argument.startswith("out") else 0):
            call = Call(name, device)
            own = call.tensors[argument]
            view = own.narrow(dim, 0, 1).clone().expand(own.shape)
            bits(own).copy_(bits(view))
            call.before.copy_(call.memory)
            expected = call.run()
            call.memory.copy_(call.before)
            try:
                call.launch(**{argument: view})
            except NotImplementedError as refusal:
                if not re.search(STATED_LIMITS, str(refusal)):
                    raise
                expected = call.before
            assert same_bits(call.memory, expected), f"{argument} in strides {view.stride()}"


@each_operation
@pytest.mark.usefixtures("much_memory")
def test_each_dimension_crosses_2_to_the_31_and_32(device, name):
    call, size = Call(name, device), 4 * (FAR + 2**22)
    if device == "cpu":  # Only the pages that are touched get memory.
        store = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | MAP_NORESERVE), dtype=torch.uint8)
    else:
        store = torch.empty(size, dtype=torch.uint8, device=device)
    for argument, tensor in call.tensors.items():
        for dim in [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]:
            strides = list(tensor.stride())
            strides[dim] = ceil_div(FAR, 16 * (tensor.shape[dim] - 1)) * 16
            assert_same_through(call, argument, store.view(tensor.dtype).as_strided(tensor.shape, strides))


@each_operation
def test_an_output_that_overlaps_an_input_is_refused(device, name):
    call = Call(name, device)
    inputs = [tensor for argument, tensor in call.tensors.items() if argument not in call.outputs]
    output, first = call.outputs[0], max(inputs, key=torch.numel)
    own = call.tensors[output]
    view = (
        call.memory[first.storage_offset() * first.itemsize + 16 :].view(own.dtype).as_strided(own.shape, own.stride())
    )
    with pytest.raises(ValueError, match="overlaps"):
        call.launch(**{output: view})
    assert same_bits(call.memory, call.before)


@pytest.mark.gpu
@each_operation
def test_a_tensor_on_the_wrong_device_is_refused(name):
    call = Call(name, "cuda")
    for argument, tensor in call.tensors.items():
        with pytest.raises(ValueError, match="it must be on"):
            call.launch(**{argument: tensor.cpu()})
    assert same_bits(call.memory, call.before)
