"""Turns a kernel into an object file with one function: `void kernel(int64 *arguments, int64 task, float *scratch)`."""

from __future__ import annotations

import pkgutil
from importlib import import_module
from inspect import isfunction
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types

from radixlm.kernels.cpu.arguments import Element, KernelVariant
from radixlm.kernels.cpu.jit.emitter import I64, POINTER, IREmitter
from radixlm.kernels.cpu.jit.language import INT, PointerType, TypedPointer, jit, primitive
from radixlm.kernels.cpu.target import TARGET


def _find_kernels() -> dict[type, Any]:
    """All kernels, by argument type. A function `foo_bar` of this package is a kernel if its `a` is a `FooBarArgs`."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = [import_module(f"{__package__}.{name}") for name in names if name not in ("__main__", "compiler")]
    functions = (value for module in modules for value in vars(module).values() if isfunction(value))
    return {get_type_hints(f)["a"]: f for f in functions if _is_kernel(f)}


def _is_kernel(function: Any) -> bool:
    return bool(function.__name__.replace("_", "") + "args" == function.__annotations__.get("a", "").lower())


KERNELS = _find_kernels()


def compile_kernel(variant: KernelVariant) -> bytes:
    if numba.config.DISABLE_JIT:
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
    unpack, kernel = _define_unpack(*variant), jit(KERNELS[variant.arguments])
    signature = types.void(PointerType("int64"), INT, PointerType("float32"))
    entry = numba.cfunc(signature, error_model="numpy")(
        lambda words, task, scratch: kernel(unpack(words), task, scratch)
    )

    module = llvm.parse_assembly(entry.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == entry.native_name:
            value.name = variant.symbol
        elif not value.is_declaration:
            value.linkage = "internal"

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TARGET.triple).create_target_machine(
        TARGET.cpu, TARGET.features, opt=3, reloc="pic", codemodel="small"
    )
    module.triple, module.data_layout = TARGET.triple, str(machine.target_data)
    # Numba has optimised the code. What is left is to drop the paths that would report an exception to Python.
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(module))


def _define_unpack(arguments: type, stored: Element) -> Any:
    """A primitive that reads the tuple `arguments` from consecutive words."""
    kind, layout = _translate(arguments, stored)

    @primitive(kind, PointerType)
    def unpack(e: IREmitter, words: TypedPointer) -> ir.Value:
        return e.load(words.address, layout)

    return unpack


def _translate(hint: Any, stored: Element) -> tuple[types.Type, ir.Type]:
    """An annotation of `arguments` as Numba's type and LLVM's."""
    if hint is int:
        return INT, I64
    if hint is float:
        return types.float64, ir.DoubleType()
    if metadata := get_args(hint):
        return PointerType(stored if metadata[1] == "stored" else metadata[1]), POINTER
    fields = [_translate(field, stored) for field in get_type_hints(hint, include_extras=True).values()]
    return types.NamedTuple([kind for kind, _ in fields], hint), ir.LiteralStructType([kind for _, kind in fields])
