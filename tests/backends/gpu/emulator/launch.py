"""The hook into JAX: on a CPU, each Mosaic GPU kernel is compiled to PTX and launched in the emulator.

JAX has no public way to do any of this, so the private names are all here.
"""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.pallas import mpmd
from jax._src.pallas.mosaic_gpu import pallas_call_registration
from jax.experimental.mosaic.gpu import core, launch_context
from jaxlib.mlir import ir, passmanager

from benchmarks import chips
from tests.backends.gpu.emulator.block import Block
from tests.backends.gpu.emulator.memory import FRESH, pointer_to
from tests.backends.gpu.emulator.transfers import TensorMap

_CHIP = jax.make_user_context()  # JAX keeps the traces for each chip apart
_ENTERED = []  # executables outlive a context, so a launch looks up its GPU
_PTX = {}  # by chip and module. The plugin compiles a module once in a process, and prints it only then.


@dataclasses.dataclass
class EmulatedGpu:
    """Two settings, and what its launches have found."""

    one_warp_at_a_time: bool = False
    edit: Callable[[str], str] = str  # of each kernel's PTX
    hazards: list = dataclasses.field(default_factory=list)
    # For each kernel, by a name such as "decode": the opcodes of the busiest block of its last launch.
    executed: dict = dataclasses.field(default_factory=dict)


@contextlib.contextmanager
def emulated(chip, **settings):
    """Within it, kernels run on an `EmulatedGpu`. Wait for results before reading its hazards."""
    gpu, tensor_maps, describe = EmulatedGpu(**settings), [], launch_context.LaunchContext._get_tma_desc

    def describe_and_record(context, array, transforms, peer, box, swizzle, *others, **options):
        known = len(context.tma_descriptors)
        descriptor = describe(context, array, transforms, peer, box, swizzle, *others, **options)
        if len(context.tma_descriptors) > known:
            tensor_maps.append(_tensor_map(array, transforms, box, swizzle))
        return descriptor

    def emit_callback(context, arguments, lowered, aliases, *_, **__):
        launch = _Launch(chip, lowered, context.avals_in, aliases, tuple(tensor_maps))
        tensor_maps.clear()
        return mlir.lower_fun(lambda *arrays: jax.pure_callback(launch, launch.outputs, *arrays))(context, *arguments)

    with (
        _CHIP(chip),
        chips.as_default(chip),
        mock.patch.object(launch_context.LaunchContext, "_get_tma_desc", describe_and_record),
        mock.patch.object(pallas_call_registration, "_emit_mosaic_gpu_custom_call", emit_callback),
        mock.patch.object(mpmd, "_mpmd_map_fallback_lowering", mpmd._mpmd_map_mgpu_lowering),
    ):
        _ENTERED.append(gpu)
        try:
            yield gpu
        finally:
            _ENTERED.pop()


class _Launch:
    """A kernel as a function of NumPy arrays. Its buffers are its inputs, then its outputs."""

    def __init__(self, chip, lowered, inputs, aliases, tensor_maps):
        self.outputs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in lowered.new_out_shapes]
        source = re.sub(
            r'(dump_basename = "\w+)_\d+', r"\1", lowered.module.operation.get_asm(print_generic_op_form=True)
        )
        if (chip, source) not in _PTX:
            _PTX[chip, source] = _compiled(chip, lowered.module, inputs, self.outputs)
        self._ptx = _PTX[chip, source]
        self._name = re.search(r"\.entry\s+(?:jkv_)?([^\W_]+)", self._ptx)[1]
        in_place = {len(inputs) + output: given for given, output in aliases}
        self._results = [in_place.get(i, i) for i in range(len(inputs), len(inputs) + len(self.outputs))]
        shared_bytes, used = _launch_settings(source, lowered.module.context)
        self._settings = lowered.grid, shared_bytes, [pointer_to(in_place.get(i, i)) for i in used], tensor_maps
        self._blocks = {self._ptx: Block(self._ptx, *self._settings)}

    def __call__(self, *arrays):
        gpu = _ENTERED[-1]
        if (ptx := gpu.edit(self._ptx)) not in self._blocks:
            self._blocks[ptx] = Block(ptx, *self._settings)
        buffers = [np.ravel(np.asarray(array)).view(np.uint8) for array in arrays]
        buffers += [np.full(x.size * x.dtype.itemsize, FRESH, np.uint8) for x in self.outputs]
        buffers, hazards, gpu.executed[self._name] = self._blocks[ptx].run_grid(buffers, gpu.one_warp_at_a_time)
        gpu.hazards += hazards
        return [buffers[i].view(x.dtype).reshape(x.shape) for i, x in zip(self._results, self.outputs)]


def _compiled(chip, module, inputs, outputs):
    def kernel(_, *arrays):
        return core.mosaic_gpu_p.bind(*arrays, module=module, out_types=tuple(outputs), inout_types=())

    with jax.core.eval_context():
        return chips.compile_with_ptx(chip, kernel, (), *inputs)[1][0]


def _launch_settings(source, context):
    """The bytes of shared memory, and the parameters: the buffers that it uses, in the order of their first use."""
    module = ir.Module.parse(source, context)
    passmanager.PassManager.parse("builtin.module(canonicalize)", context).run(module.operation)
    host, launch = re.search(r"(.*?)\n( +)(%\w+ = gpu\.launch .*?)\n\2\}", str(module), re.DOTALL).group(1, 3)
    marks = rf"{launch_context.KERNEL_ARG_ID_ATTR} = (\d+) : i32, {launch_context.ORIGINAL_KERNEL_ARG_ATTR}"
    buffers = dict(re.findall(rf"(%\w+) = .*{marks}", host))
    used = [int(buffers[value]) for value in dict.fromkeys(re.findall(r"%\w+", launch)) if value in buffers]
    return int(re.search(r"dynamic_shared_memory_size %c(\d+)", launch)[1]), used


def _tensor_map(array, transforms, box, swizzle):
    """The host builds these at each launch, so the PTX does not have them."""
    argument = launch_context._find_kernel_argument_for_gmem_ref(array)
    kind = ir.MemRefType(argument.type)
    shape, strides = tuple(kind.shape), tuple(kind.get_strides_and_offset()[0])
    for transform in transforms:
        shape, strides = transform.transform_shape(shape), transform.transform_strides(strides)
    pointer = pointer_to(argument.owner.attributes[launch_context.KERNEL_ARG_ID_ATTR].value)
    return TensorMap(pointer, kind.element_type.width // 8, shape, strides, tuple(box), int(swizzle or 16))
