"""Compiling a plan once, and keeping the code for later runs. LLVM alone loads in a tenth of the time of Numba."""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from verdictmri.atomic import replace_bytes
from verdictmri.fusion.code_folder import COMPILING, code_folder
from verdictmri.fusion.planning import Loop

# ctypes releases the interpreter lock for the call.
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)
_loaded: dict[str, tuple[Any, Callable[..., None]]] = {}  # the engine owns the code


def machine_code(loops: list[Loop]) -> Callable[..., None]:
    """The function that `emission` describes."""
    with COMPILING:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        processor = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        name = sha256(repr([loops, processor, llvmlite.__version__]).encode()).hexdigest()[:24]
        if name not in _loaded:
            machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*processor, jit=True)
            path = code_folder() / f"fused_{name}.o"
            stored = path.read_bytes() if path.exists() else b""
            checksum, code = stored[:32], stored[32:]
            if sha256(code).digest() != checksum:  # damaged code would crash
                code = _compiled(loops, machine)
                with suppress(OSError):  # a full disk only costs the next run its time
                    replace_bytes(path, sha256(code).digest() + code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[name] = engine, _SIGNATURE(engine.get_function_address("run"))
        return _loaded[name][1]


def _compiled(loops: list[Loop], machine: Any) -> bytes:
    from verdictmri.fusion.emission import emit

    module = llvm.parse_assembly(emit(loops))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)
