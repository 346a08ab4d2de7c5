"""Turns a recorded controller into an ONNX model, and runs that in ONNX Runtime."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import onnxruntime
import torch
from onnxscript import ir, optimizer
from torch import nn

from alf_async.core.errors import AlfError
from alf_async.core.nest import leaves, map_nest
from alf_async.core.spaces import Array
from alf_async.tools.export.controller import Arguments, Controller, named_leaves

_OPSET = 18
_NEXT = "next_"  # ONNX lets no output have an input's name

# ONNX Runtime moves tensors of every type, but selects and compares only those of some.
_NARROW = {ir.DataType[name] for name in ("BOOL", "INT8", "UINT8", "INT16", "UINT16", "UINT32")}
_COMPARISONS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
_SELECTIONS = {"Where", "Clip", "Min", "Max"}


class FlatController(nn.Module):
    """The controller as a function from leaves to leaves, whose state has no batch axis."""

    def __init__(self, controller: Controller, arguments: Arguments) -> None:
        super().__init__()
        self.controller, self._structure = controller, map_nest(lambda _: None, arguments)
        self.inputs = named_leaves(**arguments | {"state": tuple(leaf[0] for leaf in arguments["state"])})
        self.states = list(named_leaves(state=arguments["state"]))
        self.actions = list(named_leaves(action=controller.actions))

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        remaining = iter(inputs)
        arguments = map_nest(lambda _: next(remaining), self._structure)
        state = tuple(leaf.unsqueeze(0) for leaf in arguments["state"])
        action, state = self.controller(*(arguments | {"state": state}).values())
        return *leaves(action), *(leaf[0] for leaf in state)


def convert(program: torch.export.ExportedProgram, flat: FlatController, metadata: dict[str, str]) -> bytes:
    with _quietly("torch cannot translate this policy to ONNX"):
        translated = torch.onnx.export(
            program,
            input_names=list(flat.inputs),
            output_names=[*flat.actions, *(_NEXT + name for name in flat.states)],
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,  # its rewrites take the 1e-8 that is added to a variance for 0
            verbose=False,
        )
        assert translated is not None
        model = translated.model
        optimizer.inline(model)
        optimizer.fold_constants(model, onnx_shape_inference=True)  # also gives each value its dtype
        _drop_idle_state(model, flat)
        for value in model.graph.inputs:
            if value.name in flat.states:  # an input with an initializer is optional
                value.const_value = ir.tensor(flat.inputs[value.name].numpy(), name=value.name)
                model.graph.register_initializer(value)
        _widen_integers(model.graph)
        _drop_notes(model.graph)
        model.metadata_props.update(metadata)
        return ir.to_proto(model).SerializeToString()


def play(model: bytes, episode: list[Arguments]) -> list[dict[str, Array]]:
    """Returns the outputs of each step. It starts the episode and carries the state as a user does."""
    steps: list[dict[str, Array]] = []
    state: dict[str, Array] = {}
    with _quietly("ONNX Runtime cannot run this policy"):
        session = _open(model)
        names = [output.name for output in session.get_outputs()]
        for arguments in episode:
            inputs = {name: leaf.numpy() for name, leaf in named_leaves(**arguments | {"state": ()}).items()}
            steps.append(dict(zip(names, session.run(names, inputs | state), strict=True)))
            state = {name.removeprefix(_NEXT): steps[-1][name] for name in names if name.startswith(_NEXT)}
    return steps


def usage(path: Path) -> str:
    """Returns the code that acts with this very file."""
    session = _open(path.read_bytes())
    inputs = "{" + ", ".join(f"{value.name!r}: ..." for value in session.get_inputs()) + "}"
    outputs = [value.name for value in session.get_outputs()]
    actions = ", ".join(f"outputs[{name!r}]" for name in outputs if not name.startswith(_NEXT))
    start = (
        f"  session = onnxruntime.InferenceSession({str(path)!r})\n"
        "  names = [output.name for output in session.get_outputs()]\n"
    )
    if not any(name.startswith(_NEXT) for name in outputs):
        return (
            f"{start}  outputs = dict(zip(names, session.run(names, {inputs})))\n"
            f"  action = {actions}\nThis policy has no state."
        )
    return (
        f"{start}  state = {{}}  # at the start of each episode\n"
        f"  outputs = dict(zip(names, session.run(names, {inputs} | state)))\n"
        f"  action = {actions}\n"
        f"  state = {{n.removeprefix({_NEXT!r}): outputs[n] for n in names if n.startswith({_NEXT!r})}}\n"
        "This policy HAS STATE, so feed it back at every step. Without it there is no error, and each step "
        "acts as the first of an episode."
    )


def _open(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised as well
    options.intra_op_num_threads = 1  # the run may still be going on
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _drop_idle_state(model: ir.Model, flat: FlatController) -> None:
    """Keeps the state that an action depends on, now or through a later state."""
    graph = model.graph
    outputs = {value.name: value for value in graph.outputs}
    needed: set[ir.Value] = set()
    waiting: list[ir.Value | None] = [outputs[name] for name in flat.actions]
    while waiting:
        if (value := waiting.pop()) is None or value in needed:
            continue
        needed.add(value)
        if (producer := value.producer()) is not None:
            waiting += producer.inputs
            for attribute in producer.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    waiting += attribute.value.outputs
        elif value.name in flat.states:
            waiting.append(outputs[f"{_NEXT}{value.name}"])
    for value in [value for value in graph.inputs if value.name in flat.states and value not in needed]:
        graph.inputs.remove(value)
        graph.outputs.remove(outputs[f"{_NEXT}{value.name}"])
    optimizer.remove_unused_nodes(model)


def _widen_integers(graph: ir.Graph) -> None:
    """Lets each selection and comparison of a narrow type work in int64."""

    def cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
        return ir.node("Cast", [value], {"to": int(dtype)})

    for node in list(graph):
        if node.op_type not in _COMPARISONS | _SELECTIONS:
            continue
        operands = [(index, value) for index, value in enumerate(node.inputs) if value is not None]
        if node.op_type == "Where":
            del operands[0]  # the condition
        dtype = operands[0][1].dtype
        if dtype not in _NARROW:
            continue
        for index, value in operands:
            graph.insert_before(node, widened := cast(value, ir.DataType.INT64))
            node.replace_input_with(index, widened.outputs[0])
        if node.op_type in _SELECTIONS:
            wide = ir.node(node.op_type, node.inputs)
            narrowed = cast(wide.outputs[0], dtype)
            ir.convenience.replace_nodes_and_values(
                graph, node, [node], [wide, narrowed], node.outputs, narrowed.outputs
            )


def _drop_notes(graph: ir.Graph) -> None:
    """The exporter notes the source of each part, with paths on this machine."""
    nodes = list(ir.traversal.RecursiveGraphIterator(graph))
    values = [*graph.inputs, *graph.initializers.values(), *(out for node in nodes for out in node.outputs)]
    parts: list[ir.Graph | ir.Node | ir.Value] = [graph, *nodes, *values]
    for part in parts:
        part.metadata_props.clear()


@contextlib.contextmanager
def _quietly(failure: str) -> Iterator[None]:
    """Hides what the libraries print, log and warn of, and turns their errors into ours."""
    disabled = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # the outer ones only ask for a bug report
            cause = cause.__cause__
        raise AlfError(
            f"{failure}, so nothing was written: {type(cause).__name__}: {str(cause)[:600]}\n"
            "Do without that operator or dtype in the policy, or export to a .pt2 file."
        ) from None
    finally:
        logging.disable(disabled)
