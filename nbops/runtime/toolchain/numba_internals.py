"""All contact with numba-cuda's private names, for the versions in `compiler.SUPPORTED_NUMBA_CUDA`.

Numba has no hooks for what nbops adds, so some of its functions are replaced: those of its compiler
for the length of a compile, and those of its driver for good.
"""

import contextlib
import functools
import importlib
import itertools
import math
import os
import re
import sys
import threading
import tokenize
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numba
import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import args, cgutils, compiler, dispatcher, lowering, types
from numba.cuda.core import config, typeinfer
from numba.cuda.core.compiler_lock import _numba_cuda_compiler_lock, global_compiler_lock
from numba.cuda.core.ir import Assign
from numba.cuda.cudadrv import devicearray, driver, linkable_code, nvrtc, nvvm
from numba.cuda.debuginfo import CUDADIBuilder
from numba.cuda.memory_management import nrt
from numba.cuda.misc.firstlinefinder import get_func_def_lineno

from nbops.errors import import_extra, quoted
from nbops.runtime.cache.fingerprint import callees, is_users, note_compiled
from nbops.runtime.toolchain import marks

Capability = tuple[Any, ...]  # (8, 0), or (9, 0, "a")

_NUMBA_KERNEL, _COMPILE_CUDA = dispatcher._Kernel, dispatcher.compile_cuda
_DEBUG_TYPE = CUDADIBuilder._di_subroutine_type
# A Numba function returns a status, which is 0 or -2 unless it raised.
_TRAP_IF_RAISED = "{ .reg .pred p; setp.ne.s32 p, $0, 0; setp.ne.and.s32 p, $0, -2, p; @p trap; }"
_RESHAPE_SOURCE = os.path.join(os.path.dirname(os.path.abspath(cuda.__file__)), "reshape_funcs.cu")
_LIBRARY_FOLDERS = tuple(
    f"{package.__path__[0]}{os.sep}" for package in (cuda, numba, sys.modules["nbops"])
)
_QUOTED = re.compile(r'File "([^"<]+)", line (\d+)')
_LINE_INFORMATION = re.compile(r", !dbg !\d+")
_SOURCE_KINDS = {"CUSource": "cu", "PTXSource": "ptx", "LTOIR": "ltoir"}


class LinkedFile(NamedTuple):
    name: str
    kind: str  # "cu", "ptx", "ltoir" or "machine code"
    data: Any
    is_numbas: bool  # and so includes no header that could change


class Lowered(NamedTuple):
    """A kernel as Numba's front end leaves it."""

    llvm: list[str]
    options: dict[str, Any]  # NVVM's
    files: list[LinkedFile]


class Translation(NamedTuple):
    """What the front end makes of a ``cuda.jit`` kernel."""

    entry: str
    code: Lowered
    captured: list[Any]  # device arrays, whose addresses are in the code
    stands_alone: bool  # a launch needs nothing but the code


# ---- The compiler


@contextlib.contextmanager
def without_driver(capability: Capability) -> Iterator[None]:
    """Compiling a device function asks the driver for the current device's capability."""
    with global_compiler_lock, _mended():
        ask_driver, compiling_thread = dispatcher.get_current_device, threading.get_ident()

        def current_device() -> Any:
            if threading.get_ident() == compiling_thread:
                return SimpleNamespace(compute_capability=capability[:2])
            return ask_driver()

        replaced = {"get_current_device": current_device, "compile_cuda": _COMPILE_CUDA}
        with mock.patch.multiple(dispatcher, **replaced):
            yield


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    """Work around numba-cuda's faults. It registers ``np.row_stack``, which NumPy 2.5 lacks."""
    with contextlib.ExitStack() as replaced:
        replaced.enter_context(mock.patch.object(lowering, "get_func_def_lineno", _first_line))
        replaced.enter_context(mock.patch.object(CUDADIBuilder, "_di_subroutine_type", _debug_type))
        if "row_stack" not in vars(np):
            vars(np)["row_stack"] = functools.wraps(np.vstack)(lambda arrays: np.vstack(arrays))
            replaced.callback(vars(np).pop, "row_stack")
        yield


def _debug_type(builder: Any, line: int, function: Any, arguments: Any) -> Any:
    """Lines need no argument types, which are slow to describe and fail for empty tuples."""
    is_full = builder.emission_kind == "FullDebug"
    return _DEBUG_TYPE(builder, line, function, arguments if is_full else {})


def _first_line(function: FunctionType) -> int:
    """Numba parses the lines that hold a function as if they stood alone.

    Those of a lambda seldom can, and a function typed at the prompt has none.
    """
    with contextlib.suppress(SyntaxError, IndexError, tokenize.TokenError):
        if below_decorators := get_func_def_lineno(function):
            return below_decorators
    return function.__code__.co_firstlineno


def nvvm_log(error: Exception) -> str:
    """NVVM's bindings raise a bare status. The reason stays in the unit that was compiling."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((unit.get_log() for unit in owners if isinstance(unit, nvvm.CompilationUnit)), "")


def place_of(error: BaseException) -> tuple[str, int] | None:
    """The user's line that Numba was compiling. For many errors its own message names none."""
    named = [(os.path.abspath(file), int(line)) for file, line in _QUOTED.findall(str(error))]
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    owners = (local.get(name) for local in reversed(frames) for name in ("inst", "self"))
    found: Any = (getattr(owner, "__dict__", {}).get("loc") for owner in owners)
    places = [*named, *((loc.filename, loc.line) for loc in found if hasattr(loc, "line"))]
    return next((place for place in places if not place[0].startswith(_LIBRARY_FOLDERS)), None)


def lower(
    function: Callable[..., None], signature: Sequence[Any], capability: Capability, **options: Any
) -> Lowered:
    link = options.pop("link")
    library, _ = compiler._compile_pyfunc_with_fixup(
        function, tuple(signature), cc=capability, lineinfo=True, debug=False, opt=True,
        device=False, abi="numba", **options,
    )  # fmt: skip
    if "nocopy" in library.get_llvm_str():
        link = [*link, _RESHAPE_SOURCE]
    return _lowered(library, link)


def _lowered(library: Any, link: Sequence[Any] = ()) -> Lowered:
    files = {_linked_file(file) for file in (*library._linking_files, *link)}
    if files:
        library._llvm_strs = list(map(_fit_to_link, library.llvm_strs))
    return Lowered(library.llvm_strs, dict(library._nvvm_options), sorted(files, key=repr))


def _linked_file(given: Any) -> LinkedFile:
    file = linkable_code.LinkableCode.from_path_or_obj(given)
    shims = (sys.modules.get(f"numba.cuda._internal.cuda_{x}") for x in ("fp16", "bf16", "fp8"))
    own = [nrt.NRT_LIBRARY, _RESHAPE_SOURCE, *(shim.shim_obj for shim in shims if shim)]
    kind = _SOURCE_KINDS.get(type(file).__name__, "machine code")
    return LinkedFile(file.name, kind, file.data, given in own)


def _fit_to_link(llvm: str) -> str:
    """Numba's line information, mended where link-time optimisation would refuse it.

    NVRTC merges the version's flag in another way, and a call that is inlined needs a line.
    """
    lines = llvm.replace('i32 2, !"Debug Info Version"', 'i32 1, !"Debug Info Version"').split("\n")
    place = ""
    for number in reversed(range(len(lines))):
        if not (line := lines[number]).startswith(" "):
            place = "" if line == "}" else place
        elif found := _LINE_INFORMATION.search(line):
            place = found[0]
        elif " call " in line:
            lines[number] += place
    return "\n".join(lines)


def run_nvvm(llvm: Sequence[str], capability: Capability, options: Mapping[str, Any]) -> bytes:
    return nvvm.compile_ir(llvm, **options, arch=nvrtc.get_arch_option(*capability))


def run_nvrtc(file: LinkedFile, capability: Capability, ltoir: bool) -> bytes:
    """With Numba's header folders."""
    return bytes(nvrtc.compile(file.data, file.name, capability, ltoir=ltoir)[0].code)


def settings() -> dict[str, str]:
    return {name: repr(value) for name, value in vars(config).items() if name.isupper()}


def declared_signatures(function: Any) -> list[tuple[Any, ...]]:
    """The argument types that ``cuda.jit`` was given, if any."""
    return [] if getattr(function, "_can_compile", True) else list(function.overloads)


@contextlib.contextmanager
def afresh_with_lines(callees: Sequence[Any]) -> Iterator[None]:
    """Compile ``cuda.jit`` device functions anew: with their own lines, and today's globals."""
    # Those with signatures are compiled here, so they come last, and after what they call.
    jitted = [callee for callee in reversed(callees) if hasattr(callee, "compile_device")]
    jitted.sort(key=lambda callee: not callee._can_compile)
    with contextlib.ExitStack() as replaced:
        for callee in jitted:
            declared = [] if callee._can_compile else list(callee.overloads.values())
            options = callee.targetoptions | {"lineinfo": True, "debug": False, "opt": True}
            replaced.enter_context(mock.patch.multiple(callee, overloads={}, targetoptions=options))
            for old in declared:
                with typeinfer.register_dispatcher(callee):
                    callee.compile_device(old.signature.args, old.signature.return_type)
        yield


def trapping_exceptions() -> contextlib.AbstractContextManager[Any]:
    """Make ``assert`` and ``raise`` stop the kernel. Otherwise they only end their own thread."""
    fix_up = compiler.kernel_fixup

    def trap_and_fix_up(kernel: Any, debug: bool) -> None:
        for block in kernel.blocks:
            if isinstance(leave := block.terminator, ir.Ret):
                builder = ir.IRBuilder(block)
                builder.position_before(leave)
                kind = ir.FunctionType(ir.VoidType(), [leave.return_value.type])
                trap = builder.asm(kind, _TRAP_IF_RAISED, "r", [leave.return_value], True)
                trap.metadata = leave.metadata
        fix_up(kernel, debug)

    return mock.patch.object(compiler, "kernel_fixup", trap_and_fix_up)


@contextlib.contextmanager
def marking() -> Iterator[None]:
    """Mark arrays and indices, for code that ships too: Numba keeps helpers for later compiles."""
    from numba.cuda import cudaimpl  # these two need `_mended`
    from numba.cuda.np import arrayobj

    if isinstance(getattr(cudaimpl._generic_array, "__self__", None), _Marker):
        yield  # a device function of the kernel that is being marked
        return
    marker = _Marker(cudaimpl._generic_array, arrayobj.basic_indexing)
    with contextlib.ExitStack() as replaced:
        replace = lambda *what: replaced.enter_context(mock.patch.object(*what))  # noqa: E731
        replace(lowering.Lower, "lower_assign", lambda *given: marker.assign(*given))
        replace(cudaimpl, "_generic_array", marker.allocate)
        replace(arrayobj, "basic_indexing", marker.index)
        replace(cgutils, "get_item_pointer", marker.point)
        yield


class _Marker:
    """Wraps the functions by which Numba allocates and indexes arrays."""

    def __init__(self, allocate: Callable[..., Any], basic_indexing: Callable[..., Any]) -> None:
        self._assigning: tuple[Any, str]  # a function's IR, and the variable that is next assigned
        self._assign, self._allocate = lowering.Lower.lower_assign, allocate
        self._index, self._point = basic_indexing, cgutils.get_item_pointer

    def assign(self, lower: Any, kind: Any, assignment: Any) -> Any:
        self._assigning = lower.func_ir, assignment.target.name
        return self._assign(lower, kind, assignment)

    @property
    def _target(self) -> str:
        """The user's name for that variable. Unpacking a tuple goes through a temporary."""
        function, target = self._assigning
        statements = (statement for block in function.blocks.values() for statement in block.body)
        copies = (s for s in statements if isinstance(s, Assign) and str(s.value) == target)
        names = itertools.chain([target], (copy.target.name for copy in copies))
        return next(filter(str.isidentifier, (name.partition(".")[0] for name in names)), "")

    def allocate(self, context: Any, builder: Any, shape: Any, dtype: Any, **options: Any) -> Any:
        array = self._allocate(context, builder, shape, dtype, **options)
        itemsize = context.get_abi_sizeof(context.get_data_type(dtype))
        if options["addrspace"] == nvvm.ADDRSPACE_LOCAL:
            view = context.make_array(types.Array(dtype, len(shape), "C"))(context, builder, array)
            marks.mark_local_array(builder, view.data, self._target, itemsize * math.prod(shape))
        elif options["addrspace"] == nvvm.ADDRSPACE_SHARED and self._target:
            named = marks.SharedArray(self._target, tuple(shape), itemsize)
            marks.mark_shared_array(builder, options["symbol_name"], named)
        return array

    def index(self, context: Any, builder: Any, kind: Any, array: Any, *rest: Any, **_: Any) -> Any:
        with self._bounds_as_marks(builder, array):
            return self._index(context, builder, kind, array, *rest[:2], boundscheck=True)

    def point(
        self, context: Any, builder: Any, kind: Any, array: Any, indices: Any, **options: Any
    ) -> Any:
        """Atomics and cache hints index by this, and only they ask it to wrap around."""
        if not options.get("wraparound"):
            return self._point(context, builder, kind, array, indices, **options)
        with self._bounds_as_marks(builder, array):
            return self._point(context, builder, kind, array, indices, True, True)

    @contextlib.contextmanager
    def _bounds_as_marks(self, builder: Any, array: Any) -> Iterator[None]:
        axes: list[marks.Axis] = []

        def note(context: Any, builder: Any, position: Any, size: Any, axis: int) -> None:
            stride = builder.extract_value(array.strides, axis)
            axes.append(marks.Axis(axis, position, size, stride))

        with mock.patch.object(cgutils, "do_boundscheck", note):
            yield
        if axes:
            marks.mark_index(builder, array.data, axes)


# ---- The driver


def launch_error() -> Any:
    """What cuda.core raises for a launch that the driver refuses."""
    return import_extra("cuda.core._utils.cuda_utils", "cu13").CUDAError


def has_used_driver() -> bool:
    return bool(driver.driver.devices)


def defer_compiles_without_driver() -> None:
    """``cuda.jit`` compiles for a signature at once, for the current GPU. With none, it waits."""
    if driver.driver.initialization_error is not None and dispatcher._Kernel is _NUMBA_KERNEL:
        dispatcher._Kernel = LazyKernel
        dispatcher.get_current_device = _any_device
        dispatcher.compile_cuda = _compile_marked
        dispatcher.CUDADispatcher.enable_caching = lambda self: None


def _any_device() -> Any:
    return SimpleNamespace(compute_capability=config.CUDA_DEFAULT_PTX_CC)


def _compile_marked(function: Any, *given: Any, **options: Any) -> Any:
    options["lineinfo"] = options.get("lineinfo") or not options.get("debug")
    if is_users(function):
        note_compiled(function)
    try:
        with global_compiler_lock, _mended(), marking():
            return _COMPILE_CUDA(function, *given, **options)
    except Exception as error:
        if not hasattr(error, "__notes__") and (place := place_of(error)):
            error.add_note(f"at {quoted(place)}")
        raise


def replace_driver(gpu: Any) -> None:
    """Put an `emulation.gpu.EmulatedGpu` below Numba's dispatcher, arrays and streams."""

    def load_image(context: Any, image: Any, *callbacks: Any) -> Any:
        if isinstance(image, driver.ObjectCode):  # made by hand, as Numba's memory statistics are
            image = gpu.image_of_objects(*linked.get(bytes(image.code), ([image], None)))
        return load_module_image(context, gpu.load(image), *callbacks)

    def complete(linker: Any) -> Any:
        image = complete_link(linker)
        linked[bytes(image.code)] = linker._object_codes, linker._get_linker_options(ptx=False)
        return image

    if "row_stack" not in vars(np):  # the program may load the target before any kernel compiles
        with _mended():
            importlib.import_module("numba.cuda.np.arrayobj")
    linked: dict[bytes, Any] = {}  # what each piece of machine code was made from
    load_module_image, complete_link = driver.load_module_image, driver._Linker.complete
    vars(driver.driver).update(is_initialized=False, initialization_error=None)
    driver.binding = _Bindings(driver.binding, gpu.driver.call)
    driver.ExperimentalDevice, driver.Function = gpu.device, _Function
    driver.load_module_image, driver._Linker.complete = load_image, complete
    driver._to_core_stream = nrt._to_core_stream = _as_stream
    dispatcher.launch = nrt.launch = gpu.launch
    dispatcher.LaunchConfig = nrt.LaunchConfig = SimpleNamespace
    dispatcher.get_current_device = cuda.get_current_device
    dispatcher.compile_cuda, dispatcher._Kernel, LazyKernel.gpu = _compile_marked, LazyKernel, gpu
    # Its files would hold marked code, and a GPU of the same architecture would load them.
    dispatcher.CUDADispatcher.enable_caching = lambda self: None
    dispatcher.CUDADispatcher.overloads = property(_overloads_of, _set_overloads)
    args.In.to_device = args.Out.to_device = _to_device


def _overloads_of(function: Any) -> Any:
    """Whoever looks at a device function finds it compiled, even if its kernels were stored."""
    if "stored_callers" in vars(function) and not _numba_cuda_compiler_lock._lock._is_owned():
        for kernel in vars(function).pop("stored_callers"):
            kernel.real_library()
    return vars(function)["overloads"]


def _set_overloads(function: Any, overloads: Any) -> None:
    vars(function)["overloads"] = overloads


class _Bindings:
    """``cuda.bindings.driver`` with its calls answered."""

    def __init__(self, bindings: Any, call: Callable[[str], Any]) -> None:
        self._bindings, self._call = bindings, call

    def __getattr__(self, name: str) -> Any:
        is_call = name.startswith("cu") and name[2].isupper()
        return self._call(name) if is_call else getattr(self._bindings, name)


class _Function(driver.Function):
    """Its attributes take a run of the assembler, so they wait until they are asked for."""

    def __init__(self, module: Any, kernel: Any, name: str) -> None:
        self.module, self.kernel, self.handle, self.name = module, kernel, kernel.handle, name

    @property
    def attrs(self) -> Any:
        return driver.FuncAttr(*self.kernel.resources)


def _as_stream(stream: Any) -> Any:
    if stream and not isinstance(stream, driver.Stream):
        raise TypeError(f"Expected a Stream object or 0, got {type(stream).__name__}")
    return stream or driver.Stream(driver.binding.CUstream(0))


class ArrayPointer(NamedTuple):
    """A kernel's parameter that points to a device array."""

    address: int
    array: Any  # None for a bare pointer
    name: str = ""


def address_of(array: Any) -> int:
    return array.device_ctypes_pointer.value or 0


def _to_device(hint: Any, afterwards: list[Callable[[], Any]], stream: Any = 0) -> Any:
    """As ``In`` and ``Out`` do it, but with Numba's own arrays in place of cuda.core's."""
    value, is_output = hint.value, isinstance(hint, args.Out)
    LazyKernel.gpu.require_reachable(value)
    array, is_copy = devicearray.auto_device(value, stream, not is_output or hint.copy_input)
    if is_copy and is_output and np.asarray(value).flags.writeable:
        afterwards.append(lambda: driver.device_to_host(value, array, array.alloc_size))
    layout = SimpleNamespace(strides_in_bytes=array.strides, is_contiguous_c=1, is_contiguous_f=1)
    sizes = {"shape": array.shape, "size": int(array.size), "dtype": array.dtype}
    return SimpleNamespace(ptr=ArrayPointer(address_of(array), array), _layout=layout, **sizes)


class _Named(NamedTuple):
    name: str
    value: Any


class LazyKernel(_NUMBA_KERNEL):  # type: ignore[misc, valid-type]
    """Numba's kernel. Its front end runs only if the GPU has no stored code, or a user asks."""

    gpu: Any = None
    launch_config_sensitive = cooperative = objectmode = False
    entry_point = None

    def __init__(self, py_func: Any, argtypes: Any, **options: Any) -> None:
        self.py_func, self.argtypes, self.options = py_func, argtypes, options
        self.signature, self.debug = types.void(*argtypes), options.get("debug")
        self.extensions = options.get("extensions") or []
        self._codelibrary = self._stand_in = _Library(self)
        self._real: Any = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "_type_annotation":
            raise AttributeError(name)
        self.real_library()
        return object.__getattribute__(self, name)

    def real_library(self) -> Any:
        with global_compiler_lock:
            if self._real is None:
                options = self.options | {"link": list(self.options.get("link") or ())}
                super().__init__(self.py_func, self.argtypes, **options)
                self._real, self._codelibrary = self._codelibrary, self._stand_in
                self._lowered = _lowered(self._real)
        return self._real

    def translate(self) -> Translation:
        library = self.real_library()
        links_users_code = not all(file.is_numbas for file in self._lowered.files)
        needs_numba = self.debug or self.launch_config_sensitive or config.CUDA_NRT_STATS
        captured = [x for x in library.referenced_objects.values() if cuda.is_cuda_array(x)]
        stands_alone = not (links_users_code or needs_numba or captured or self.cooperative)
        return Translation(self.entry_name, self._lowered, captured, stands_alone)

    def link_inputs(self) -> tuple[Sequence[Any], Any]:
        """cuda.core's objects and options, from which Numba makes the machine code."""
        library = self.real_library()
        capability = library._ensure_cc(None)
        linker = driver._Linker(library._max_registers, cc=capability, lto=library._lto)
        library._link_all(linker, capability)
        return linker._object_codes, linker._get_linker_options(ptx=False)

    def bind(self) -> None:
        if self.gpu is not None:
            self._codelibrary.get_cufunc()

    def load(self) -> None:
        context = cuda.current_context()  # says so if there is no GPU
        image, real = self.gpu.image_of(self), self._real
        callbacks = (real._setup_functions, real._teardown_functions) if real else ([], [])
        module = context.create_module_image(image, *callbacks)
        self._stand_in.function = module.get_function(image.entry)
        if real:
            super().bind()
            return
        for callee in callees(self.py_func):
            if isinstance(callee, dispatcher.CUDADispatcher):
                vars(callee).setdefault("stored_callers", weakref.WeakSet()).add(self)

    def launch(self, values: Sequence[Any], *configuration: Any) -> None:
        super().launch(list(map(_Named, self.py_func.__code__.co_varnames, values)), *configuration)

    def _prepare_args(self, kind: Any, given: Any, stream: Any, retr: Any, packed: Any) -> None:
        name, value = given if isinstance(given, _Named) else ("", given)
        if isinstance(kind, types.BaseTuple) and not self.extensions:
            members = [f".{field}" for field in getattr(kind, "fields", ())]
            members = members or [f"[{position}]" for position in range(len(kind))]
            value = [
                _Named(name + member, part) for member, part in zip(members, value, strict=True)
            ]
        start = len(packed)
        super()._prepare_args(kind, value, stream, retr, packed)
        if isinstance(kind, types.CPointer) and isinstance(value, int | np.integer):
            packed[start:] = [ArrayPointer(int(value), None)]
        for position in range(start, len(packed)):
            if isinstance(pointer := packed[position], ArrayPointer) and not pointer.name:
                packed[position] = pointer._replace(name=name)


class _Library:
    """Stands for a kernel's library of code."""

    def __init__(self, kernel: LazyKernel) -> None:
        self.kernel, self.function = kernel, None

    def get_cufunc(self) -> Any:
        if self.function is None:
            self.kernel.load()
        return self.function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernel.real_library(), name)
