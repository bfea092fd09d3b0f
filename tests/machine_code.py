"""Reads a compiled kernel's machine code for a fault that a run shows only now and then.

Hopper's matrix products (HGMMA, and QGMMA for FP8) run beside the instructions that follow them, and may take their
first operand from registers. `ptxas` before 13.3 can reuse those too soon: see `common.finish_product`.
"""

import re
import subprocess
from tempfile import NamedTemporaryFile

LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]+\*/\s+(@!?\w+\s+)?([\w.]+)\s*([^;]*?)\s*;", re.MULTILINE)


def compile_safely(launcher, key, kernel):
    """`Launcher.compile`, for a kernel that must fit the GPU and leave its products' operands alone."""
    compiled = launcher.compile(key, kernel)
    assert compiled.metadata.shared <= launcher.gpu.shared_bytes, (key, compiled.metadata.shared)
    if "wgmma" in compiled.asm["ptx"]:
        assert not (races := find_races(disassemble(compiled))), (key, races)
    return compiled


def disassemble(compiled):
    from triton import knobs

    with NamedTemporaryFile() as file:
        file.write(compiled.kernel)
        file.flush()
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


def find_races(listing):
    """The instructions that, on some path, write a register that a product may still read."""
    lines = LINE.findall(listing)
    labels = {line[0]: index for index, line in enumerate(lines) if line[0]}
    # Before each line: the registers in use, by the fewest groups of products closed since (-1: its own is open).
    ages, todo, races = {0: {}}, [0], set()
    while todo:
        busy = dict(ages[index := todo.pop()])
        _, condition, name, rest = lines[index]
        operands, following = rest.split(", "), [index + 1]
        if name.startswith(("BRA", "EXIT")) and not condition and len(operands) == 1:
            following = []
        if "GMMA" in name:
            busy |= dict.fromkeys(list_registers(operands[1], 4), -1)
            busy = {register: age + ("gsb0" in operands) for register, age in busy.items()}
        elif name.startswith("WARPGROUP.DEPBAR"):
            busy = {register: age for register, age in busy.items() if age < int(operands[1], 16)}
        elif name.startswith("BRA"):
            following.append(labels[re.search(r"\.L\w+", rest)[0]])
        elif busy.keys() & list_registers(operands[name.startswith("SHFL")], count_written(name)):
            races.add(f"{name} {rest}")
        for place in following:
            known = ages.get(place, {})
            merged = known | {register: min(age, known.get(register, age)) for register, age in busy.items()}
            if place < len(lines) and merged != ages.get(place):
                ages[place] = merged
                todo.append(place)
    return sorted(races)


def list_registers(operand, count):
    first = re.fullmatch(r"R(\d+)", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count) if first else ())


def count_written(name):
    words = name.split(".")
    if words[0] == "LDSM":
        return int(words[-1]) if words[-1].isdigit() else 1
    return 4 if "128" in words else 2 if {"64", "WIDE", "CS2R"} & set(words) else 1
