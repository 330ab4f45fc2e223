"""Generates, compiles and interprets Triton kernels for a GPU that this machine does not have."""

import inspect
import linecache
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.choices import InductorChoices
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.nn.attention import flex_attention
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import create_function_from_signature

from support.flex_on_cpu import use_flex_on_cpu
from tiltyard.learner import tree_attention

# The limit for one thread block, by compute capability (CUDA C++ Programming Guide).
SHARED_MEMORY_BYTES = {
    (7, 5): 64 * 1024,
    (8, 0): 163 * 1024,
    (8, 6): 99 * 1024,
    (8, 9): 99 * 1024,
    (9, 0): 227 * 1024,
}


def get_default_dtype(capability):
    """Return what `model.dtype = "auto"` resolves to. Native bfloat16 starts at sm_80."""
    return torch.bfloat16 if capability >= (8, 0) else torch.float32


def format_target(capability):
    return f"sm_{_get_target(capability).arch}"


def _get_target(capability):
    major, minor = capability
    return GPUTarget("cuda", 10 * major + minor, warp_size=32)


@dataclass(frozen=True)
class Kernel:
    """A Triton function, specialized for one GPU and for arguments of the types in `signature`."""

    function: triton.JITFunction
    capability: tuple[int, int]
    signature: dict[str, str]
    constants: dict[str, object]
    options: dict[str, object]

    @classmethod
    def from_launch(cls, function, capability, args, kwargs):
        """Bind the arguments of `function[grid](*args, **kwargs)` as Triton's launcher does."""
        backend = make_backend(_get_target(capability))
        bind = create_function_from_signature(function.signature, function.params, backend)
        values, specializations, options = bind(*args, **kwargs)
        signature = {name: kind for name, (kind, _) in zip(values, specializations, strict=True)}
        constants = {name: values[name] for name in values if signature[name] == "constexpr"}
        return cls(function, capability, signature, constants, options)

    def compile(self):
        """Return the kernel as machine code. Triton's cache is neither read nor written."""
        with tempfile.TemporaryDirectory() as directory, triton.knobs.cache.scope():
            triton.knobs.cache.dir = directory
            return triton.compile(self._build_source(), _get_target(self.capability), self.options)

    @cached_property
    def shared_bytes(self):
        """The shared memory that Triton's passes allocate. Neither LLVM nor ptxas runs."""
        target = _get_target(self.capability)
        backend, context, architecture = make_backend(target), ir.context(), target.arch
        options = backend.parse_options(self.options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        codegen = backend.get_codegen_implementation(options), backend.get_module_map()
        module = self._build_source().make_ir(target, options, *codegen, context)
        module = backend.make_ttir(module, {}, options, architecture)
        module = backend.make_ttgir(module, {}, options, architecture)
        manager = ir.pass_manager(context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.convert.add_scf_to_cf(manager)
        ptx_version = get_ptx_version_from_options(options, architecture)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, architecture, ptx_version)
        manager.run(module, "allocate_shared_memory")
        return module.get_int_attr("ttg.shared")

    def _build_source(self):
        # Triton pipelines only aligned loads, so unaligned pointers would understate the memory.
        alignments = {
            (index,): [["tt.divisibility", 16]]
            for index, type_name in enumerate(self.signature.values())
            if type_name.startswith("*")
        }
        return ASTSource(self.function, self.signature, self.constants, alignments)


def interpret_kernel(function, grid, *args, **kwargs):
    """Run `function` on CPU tensors in Triton's interpreter.

    `TRITON_INTERPRET=1` would apply to the whole process, which could then compile nothing.
    """
    create_dot = interpreter.InterpreterBuilder.create_dot

    def create_float32_dot(builder, left, right, *options):
        return create_dot(builder, _upcast(left), _upcast(right), *options)

    def call_interpreted(callee, *args, **kwargs):
        rewritten = interpreter.InterpretedFunction.rewritten_fn.get(callee.fn)
        return (rewritten or interpreter.InterpretedFunction(callee.fn).rewrite())(*args, **kwargs)

    def compute_tanh(values):
        handle = interpreter.TensorHandle(np.tanh(values.handle.data), values.handle.dtype)
        return tl.tensor(handle, values.type)

    with (
        ExitStack() as stack,
        patch.object(triton.JITFunction, "__call__", call_interpreted),
        patch.object(interpreter.InterpreterBuilder, "create_dot", create_float32_dot),
        patch.object(triton_helpers.libdevice, "tanh", compute_tanh),  # It has no libdevice.
    ):
        stack.callback(interpreter._patch_lang(tl.max.fn).restore)  # For Triton's own functions.
        interpreter.InterpretedFunction(function.fn)[grid](*args, **kwargs)


def _upcast(handle):
    """The interpreter stores bfloat16 as uint16, and would multiply those integers."""
    if handle.dtype != tl.bfloat16:
        return handle
    values = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(values, tl.float32)


@contextmanager
def lower_flex_attention(capability, interpret=True):
    """Make inductor lower FlexAttention on CPU tensors as it does on a GPU of `capability`.

    Yields a list that receives the attention `Kernel` of each compiled pass. Inductor's generated
    code runs with its kernels interpreted. Without `interpret`, its outputs are uninitialized.
    """
    kernels = []

    def load_template(function, num_stages, num_warps, triton_meta, **_):
        options = {"num_stages": num_stages, "num_warps": num_warps, "sanitize_overflow": False}
        signature, constants = triton_meta["signature"], triton_meta["constants"]
        kernels.append(Kernel(function, capability, signature, constants, options))
        return _Launcher(partial(_run_template, function), interpret)

    def load_blockwise(function, **_):
        return _Launcher(partial(_run_blockwise, function), interpret)

    def load_kernel(_, name, source, device_str):
        with (
            patch.object(triton_helpers, "set_driver_to_cpu", lambda: None),
            patch.multiple(
                triton_heuristics,
                template=lambda **metadata: partial(load_template, **metadata),
                persistent_reduction=lambda **_: load_blockwise,
                reduction=lambda **_: load_blockwise,
                pointwise=lambda **_: load_blockwise,
            ),
        ):
            return getattr(PyCodeCache.load(source), name)

    get_heuristics = InductorChoices.get_config_heuristics
    lowering = import_module("torch._inductor.kernel.flex.flex_attention")
    with (
        use_flex_on_cpu("inductor"),
        torch._inductor.utils.fresh_cache(),
        torch._inductor.config.patch(cpu_backend="triton", compile_threads=1, fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        patch.object(tree_attention, "get_capability", lambda _: capability),
        patch.object(torch.cuda, "get_device_capability", lambda *_: capability),
        patch.object(
            InductorChoices, "get_config_heuristics", lambda self, *_: get_heuristics(self, "cuda")
        ),
        # With pytest's log handlers attached, torch would serialize every graph for its trace.
        patch.object(torch._logging._internal.trace_log, "handlers", []),
        patch.object(AsyncCompile, "triton", load_kernel),
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "no driver"),
        _skip_cpu_branch(flex_attention, "_apply_kernel_options"),
        _skip_cpu_branch(lowering, "flex_attention"),
    ):
        yield kernels


class _Launcher:
    """Replaces the autotuner through which inductor's generated code launches a kernel."""

    def __init__(self, run_kernel, interpret):
        self._run_kernel, self._interpret = run_kernel, interpret

    def run(self, *args, stream):
        if self._interpret:
            self._run_kernel(args)


def _run_template(function, args):
    interpret_kernel(function, args[-3:], *args[:-3])


def _run_blockwise(function, args):
    element_count = args[function.arg_names.index("xnumel")]
    blocks = {name: 128 for name in function.arg_names if name.endswith("BLOCK")}
    interpret_kernel(function, (triton.cdiv(element_count, 128),), *args, **blocks)


@contextmanager
def _skip_cpu_branch(module, name):
    """Make the function's comparisons of a device type with "cpu" false."""
    function = inspect.unwrap(getattr(module, name))
    source = inspect.getsource(function)
    assert '== "cpu"' in source, f"{name} no longer compares the device type with 'cpu'."
    source = source[source.index(f"def {name}(") :].replace('== "cpu"', '== "none"')
    filename, namespace = f"<{name}>", {}
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    exec(compile(source, filename, "exec"), vars(module), namespace)
    original_code, function.__code__ = function.__code__, namespace[name].__code__
    try:
        yield
    finally:
        function.__code__ = original_code
