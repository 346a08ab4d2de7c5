"""The functions that a loop can apply to vectors of elements, in LLVM's instructions."""

import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from alf_async.training.compiling.cpu.llvm import Kernel

TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "i8",
    torch.bool: "i1",
}
# Each has its instruction for floats and that for signed integers. One with @ is a function of LLVM's.
COMPARISONS = {
    "eq": ("fcmp oeq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne"),
    "lt": ("fcmp olt", "icmp slt"),
    "le": ("fcmp ole", "icmp sle"),
    "gt": ("fcmp ogt", "icmp sgt"),
    "ge": ("fcmp oge", "icmp sge"),
}
_BINARY = {
    **COMPARISONS,
    "add": ("fadd contract", "add"),
    "sub": ("fsub contract", "sub"),
    "mul": ("fmul contract", "mul"),
    "div": ("fdiv", ""),
    "pow": ("@pow", ""),
    "maximum": ("@maximum", "@smax"),
    "minimum": ("@minimum", "@smin"),
    "clamp_min": ("@maximum", "@smax"),
    "clamp_max": ("@minimum", "@smin"),
    "bitwise_and": ("", "and"),
    "bitwise_or": ("", "or"),
}
INSTRUCTIONS = _BINARY | {
    "abs": ("@fabs", ""),
    "sqrt": ("@sqrt", ""),
    "exp": ("@exp", ""),
    "log": ("@log", ""),
}
_SIGNLESS = ("eq", "ne", "bitwise_and", "bitwise_or")


class Reduction(NamedTuple):
    function: str  # It takes in one more value.
    start: float
    of_a_vector: str  # LLVM's name for it, on floats


REDUCING = {
    "sum": Reduction("add", 0, "fadd"),
    "amax": Reduction("maximum", -math.inf, "fmaximum"),
    "amin": Reduction("minimum", math.inf, "fminimum"),
}


def can_compute(function: str, dtype: torch.dtype, operands: int) -> bool:
    if function in REDUCING:
        return dtype.is_floating_point or (function, dtype) == ("sum", torch.int64)
    if function in INSTRUCTIONS and operands == 1 + (function in _BINARY):
        instruction = INSTRUCTIONS[function][not dtype.is_floating_point]
        return bool(instruction) and (dtype.is_signed or function in _SIGNLESS)
    return (function, operands) in (("copy", 1), ("where", 3))


@dataclass(frozen=True)
class Vectors:
    """Writes instructions on vectors of one width into a kernel. A width of 0 means scalars."""

    kernel: Kernel
    width: int

    def type(self, dtype: torch.dtype) -> str:
        return f"<{self.width} x {TYPES[dtype]}>" if self.width else TYPES[dtype]

    def repeated(self, scalar: str, dtype: torch.dtype) -> str:
        return self.kernel.repeated(scalar, TYPES[dtype], self.width)

    def apply(self, function: str, dtype: torch.dtype, *operands: str) -> str:
        kernel, type = self.kernel, self.type(dtype)
        if function == "copy":
            return operands[0]
        if function == "where":
            holds, one, other = operands
            return kernel.value(f"select {self.type(torch.bool)} {holds}, {type} {one}, {type} {other}")
        if function == "exp" and dtype == torch.float32:
            return self._exp(operands[0])
        instruction = INSTRUCTIONS[function][not dtype.is_floating_point]
        if instruction in ("@maximum", "@minimum"):
            # LLVM's own also tell -0 from 0, which takes twice as long. A NaN wins, as in torch.
            first, second = operands
            wins = self.apply("gt" if instruction == "@maximum" else "lt", dtype, second, first)
            chosen = self.apply("where", dtype, wins, second, first)
            return self.apply("where", dtype, self.apply("ne", dtype, second, second), second, chosen)
        if instruction.startswith("@"):
            return kernel.intrinsic(instruction[1:], type, *operands)
        return kernel.value(f"{instruction} {type} {', '.join(operands)}")

    def reduced(self, reduction: Reduction, dtype: torch.dtype, vector: str) -> str:
        element, operands, name = TYPES[dtype], f"{self.type(dtype)} {vector}", reduction.of_a_vector
        if not dtype.is_floating_point:
            return self.kernel.value(f"call {element} @llvm.vector.reduce.add({operands})")
        operands = f"{element} -0.0, {operands}" if name == "fadd" else operands
        return self.kernel.value(f"call reassoc {element} @llvm.vector.reduce.{name}({operands})")

    def cast(self, value: str, old: torch.dtype, new: torch.dtype) -> str:
        if old == new:
            return value
        if new == torch.bool:
            return self.apply("ne", old, value, "zeroinitializer")
        grows = new.itemsize >= old.itemsize
        if old.is_floating_point and new.is_floating_point:
            instruction = "fpext" if grows else "fptrunc"
        elif old.is_floating_point:
            instruction = "fptosi" if new.is_signed else "fptoui"
        elif new.is_floating_point:
            instruction = "sitofp" if old.is_signed else "uitofp"
        else:
            instruction = ("sext" if old.is_signed else "zext") if grows else "trunc"
        value = self.kernel.value(f"{instruction} {self.type(old)} {value} to {self.type(new)}")
        # A NaN has no integer. This makes it some integer, as in torch, and not undefined behaviour.
        return self.kernel.value(f"freeze {self.type(new)} {value}") if "fpto" in instruction else value

    def _exp(self, x: str) -> str:
        """LLVM's own calls the C library for each element. This is 2^n e^r, with r = x - n ln 2 near 0."""
        kernel, floats, integers = self.kernel, self.type(torch.float32), self.type(torch.int32)
        for comparison, bound in [
            ("lt", _constant(-88)),
            ("gt", _constant(89)),
        ]:  # These give 0 and infinity.
            x = self.apply("where", torch.float32, self.apply(comparison, torch.float32, x, bound), bound, x)
        shift = _constant(1.5 * 2**23 + 127)  # A sum of this size is whole, and ends in the exponent of 2^n.
        shifted = kernel.intrinsic("fmuladd", floats, x, _constant(1 / math.log(2)), shift)
        n = kernel.value(f"fsub {floats} {shifted}, {shift}")
        for part in (355 / 512, math.log(2) - 355 / 512):  # The product with the first part is exact.
            x = kernel.intrinsic("fmuladd", floats, n, _constant(-part), x)
        series = _constant(1 / math.factorial(7))
        for order in reversed(range(7)):
            series = kernel.intrinsic("fmuladd", floats, series, x, _constant(1 / math.factorial(order)))
        bits = kernel.value(f"bitcast {floats} {shifted} to {integers}")
        bits = kernel.value(f"shl {integers} {bits}, splat (i32 23)")
        return self.apply(
            "mul", torch.float32, series, kernel.value(f"bitcast {integers} {bits} to {floats}")
        )


def _constant(value: float) -> str:
    """Gives a vector of float32, whose literals LLVM takes as the bits of a double."""
    return f"splat (float 0x{struct.pack('>d', np.float32(value)).hex()})"
