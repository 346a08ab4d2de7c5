"""Writes functions in LLVM's assembly language, and has LLVM turn them into this processor's code.

Every kernel takes a table of 64-bit words, which holds its addresses, sizes and constants. So one kernel
serves networks of any width, and a process compiles it once however many policies use it.
"""

import contextlib
import functools
import importlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Call(NamedTuple):
    code: str  # the body of the kernel
    words: list[int]


@dataclass
class Variable:
    """A value that a loop carries from one round to the next."""

    type: str
    value: str


class Kernel:
    """A function as it is being written."""

    def __init__(self) -> None:
        self._words: list[int] = []
        self._prologue: list[str] = []
        self._lines, self._block = ["br label %body", "body:"], "body"
        self._numbers = itertools.count()

    def call(self) -> Call:
        return Call("\n".join([*self._prologue, *self._lines, "ret void"]), self._words)

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def word(self, value: float, type: str = "i64") -> str:
        """Puts a value into the table, and loads it at the start. `type` is i64, ptr or double."""
        index = len(self._words)
        self._words.append(struct.unpack("q", struct.pack("d", value))[0] if type == "double" else int(value))
        self._prologue += [
            f"%at{index} = getelementptr i64, ptr %words, i64 {index}",
            f"%word{index} = load {type}, ptr %at{index}",
        ]
        return f"%word{index}"

    def moved(self, pointer: str, count: str | int, stride: str | int) -> str:
        """The stride is in bytes."""
        return self.value(f"getelementptr i8, ptr {pointer}, i64 {self.value(f'mul i64 {count}, {stride}')}")

    def repeated(self, value: str, element: str, width: int) -> str:
        vector = f"<{width} x {element}>"
        first = self.value(f"insertelement {vector} poison, {element} {value}, i32 0")
        return self.value(f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer")

    def intrinsic(self, name: str, type: str, *operands: str) -> str:
        return self.value(f"call {type} @llvm.{name}({', '.join(f'{type} {each}' for each in operands)})")

    @contextlib.contextmanager
    def loop(self, rounds: str, carried: Sequence[Variable] = ()) -> Iterator[str]:
        """Gives the index of the round. There must be at least one."""
        before, name = self._block, f"loop{next(self._numbers)}"
        index = Variable("i64", "0")
        variables = [index, *carried]
        initial = [variable.value for variable in variables]
        self._lines += [f"br label %{name}", f"{name}:"]
        self._block, top = name, len(self._lines)
        for number, variable in enumerate(variables):
            variable.value = f"%{name}.{number}"
        yield index.value
        index.value = self.value(f"add nuw nsw i64 {index.value}, 1")
        is_done = self.value(f"icmp eq i64 {index.value}, {rounds}")
        for number, each in enumerate(variables):
            sources = f"[{initial[number]}, %{before}], [{each.value}, %{self._block}]"
            self._lines.insert(top, f"%{name}.{number} = phi {each.type} {sources}")
        self._lines += [f"br i1 {is_done}, label %{name}.end, label %{name}", f"{name}.end:"]
        self._block = f"{name}.end"

    @contextlib.contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        name = f"if{next(self._numbers)}"
        self._lines += [f"br i1 {condition}, label %{name}, label %{name}.end", f"{name}:"]
        self._block = name
        yield
        self._lines += [f"br label %{name}.end", f"{name}.end:"]
        self._block = f"{name}.end"


def _binding() -> Any:
    """LLVM is large, so only a run that compiles loads it."""
    return importlib.import_module("llvmlite.binding")


@functools.cache
def lanes() -> int:
    """Returns how many float32 one register holds."""
    features = _binding().get_host_cpu_features()
    return 16 if features.get("avx512f") else 8 if features.get("avx") else 4


class Machine:
    """Holds the kernels of this process."""

    def __init__(self) -> None:
        binding = _binding()
        binding.check_jit_execution()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(
            cpu=binding.get_host_cpu_name(), features=binding.get_host_cpu_features().flatten(), jit=True
        )
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target)
        self._addresses: dict[str, int] = {}

    def addresses(self, codes: Sequence[str]) -> list[int]:
        """Compiles those that it lacks."""
        missing = [code for code in dict.fromkeys(codes) if code not in self._addresses]
        names = {code: f"kernel{number}" for number, code in enumerate(missing, len(self._addresses))}
        if names:
            functions = [f"define void @{names[code]}(ptr %words) nounwind {{\n{code}\n}}" for code in names]
            module = _binding().parse_assembly("\n".join(functions))
            module.verify()  # The code generator would end the process.
            self._engine.add_module(module)
            self._engine.finalize_object()
            self._addresses |= {code: self._engine.get_function_address(names[code]) for code in names}
        return [self._addresses[code] for code in codes]


machine = functools.cache(Machine)
