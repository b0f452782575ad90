"""Numba plumbing: raw memory, calls by address, and a disk cache that can be missing or damaged."""

import gc
import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from steprule.backends import chunks

I32, I64 = ir.IntType(32), ir.IntType(64)
FLUSH_TO_ZERO = 0x8000
_IS_X86 = binding.get_process_triple().startswith("x86_64")
_cache_lock = threading.Lock()


@cache
def has_feature(name: str) -> bool:
    """Of the processor that Numba compiles for, which `NUMBA_CPU_FEATURES` may set."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{name}" in features.split(",")


@cache
def cache_folder() -> Path | None:
    """None unless the folder is ours alone, because Numba unpickles what it finds there."""
    root = platformdirs.user_cache_path("steprule", appauthor=False)
    # Numba notices a change to a cached function's own file, but not to the helpers and constants that it imports.
    imported = b"".join(Path(path).read_bytes() for path in (__file__, chunks.__file__))
    folder = root / hashlib.sha256(imported).hexdigest()[:16]
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.name == "posix":
            if root.stat().st_uid != os.getuid():
                return None
            root.chmod(0o700)
        folder.mkdir(exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Numba makes enough objects to set off full collections, each of which takes 0.1 s once torch is imported."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def compile_cached(decorator: Callable[..., Any], signature: Any, function: Callable[..., Any], **options: Any) -> Any:
    """For the few functions that do not depend on a rule. Kernels never reach the disk, so none can go stale."""
    folder = cache_folder()
    if folder is not None:
        with _cache_lock:
            users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
            try:
                return decorator(signature, cache=True, **options)(function)
            except Exception:
                # A damaged file can raise nearly anything. A real error comes again below.
                shutil.rmtree(folder, ignore_errors=True)
            finally:
                numba.config.CACHE_DIR = users_folder
    return decorator(signature, **options)(function)


def _peek(result: Any) -> Any:
    @intrinsic
    def peek(context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.load(builder.inttoptr(args[0], context.get_value_type(result).as_pointer()))

        return result(types.int64), emit

    return peek


def _call(result: Any) -> Any:
    @intrinsic
    def call(context: Any, address: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[1])
            function = ir.FunctionType(context.get_value_type(result), [value.type for value in values])
            return builder.call(builder.inttoptr(args[0], function.as_pointer()), values)

        return result(types.int64, arguments), emit

    return call


def _poke(kind: Any) -> Any:
    @intrinsic
    def poke(context: Any, address: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()))
            return context.get_dummy_value()

        return types.void(types.int64, kind), emit

    return poke


peek32, peek64 = _peek(types.int32), _peek(types.int64)
poke64, poke_float = _poke(types.int64), _poke(types.float64)
call32, call64 = _call(types.int32), _call(types.int64)


@intrinsic
def scratch(context: Any) -> Any:
    """The address of eight bytes on the stack."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, I64), I64)

    return types.int64(), emit


@intrinsic
def take_next(context: Any, address: Any) -> Any:
    """Adds one to a shared counter, and gives what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(args[0], I64.as_pointer()), I64(1), "monotonic")

    return types.int64(types.int64), emit


@intrinsic
def swap_float_mode(context: Any, keep: Any, add: Any) -> Any:
    """Sets this thread's floating-point mode to `(old & keep) | add`, and gives the old one. Only x86 needs it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not _IS_X86:
            return I32(0)
        slot = cgutils.alloca_once(builder, I32)
        kind = ir.FunctionType(ir.VoidType(), [slot.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.stmxcsr"), [slot])
        old = builder.load(slot)
        builder.store(builder.or_(builder.and_(old, args[0]), args[1]), slot)
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse.ldmxcsr"), [slot])
        return old

    return types.int32(types.int32, types.int32), emit
