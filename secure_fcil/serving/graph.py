"""A model as data: named tensors and a list of operator calls, both kept in model.safetensors.

`torch.export.load` can unpickle and evaluates text from the file, so `predict` runs this form instead.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Node

from secure_fcil.serving.operators import allowed, name_of

INPUT = "x"
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class OperatorError(ValueError):
    """The graph calls something that is not a known tensor operator."""


class Graph(nn.Module):
    """Each of `steps` has a `name`, an `operator`, `args` and `kwargs`.

    An argument is JSON's own, or {"value": the input, a tensor or an earlier step}, or {"torch": a constant
    such as "float32"}.
    """

    def __init__(self, steps: list[dict[str, Any]], output: str, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.steps, self.output = steps, output
        self.weights = nn.Module()
        for name, tensor in tensors.items():
            self.weights.register_buffer(name, tensor)
        self._functions = []
        for step in steps:
            if (function := allowed(step["operator"])) is None:
                raise OperatorError(f"it calls {step['operator']!r}, which is not a known tensor operator")
            self._functions.append(function)
        last_use = {name: place for place, step in enumerate(steps) for name in _read_by(step)}
        self._spent: list[list[str]] = [[] for _ in steps]
        for name in last_use.keys() - {output}:
            self._spent[last_use[name]].append(name)

    def forward(self, x: Tensor) -> Tensor:
        values = dict(self.weights.named_buffers(remove_duplicate=False)) | {INPUT: x}
        for step, function, spent in zip(self.steps, self._functions, self._spent, strict=True):
            options = {key: _decoded(value, values) for key, value in step["kwargs"].items()}
            values[step["name"]] = function(*_decoded(step["args"], values), **options)
            for name in spent:
                del values[name]
        return values[self.output]

    @classmethod
    def of(cls, program: ExportedProgram) -> Self:
        """Only what the output needs: a decoder, for one, is left behind."""
        graph, stored = program.graph, program.state_dict | program.constants
        graph.eliminate_dead_code(lambda node: node.op != "call_function" or _mutates(node))
        # Copied, because a view would be saved with all of the tensor that it is cut from.
        tensors = {
            spec.arg.name: stored[spec.target].detach().clone(memory_format=torch.contiguous_format)
            for spec, node in zip(
                program.graph_signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
            )
            if spec.target and node.users
        }
        steps = [
            {
                "name": node.name,
                "operator": name_of(node.target),
                "args": _encoded(node.args),
                "kwargs": {key: _encoded(value) for key, value in node.kwargs.items()},
            }
            for node in graph.nodes
            if node.op == "call_function"
        ]
        return cls(steps, str(program.graph_signature.user_outputs[0]), tensors)

    def save(self, path: Path) -> None:
        graph = json.dumps({"steps": self.steps, "output": self.output})
        save_file(self.weights.state_dict(), path, {"graph": graph})

    @classmethod
    def load(cls, path: Path) -> Self:
        with safe_open(path, "pt") as file:
            graph = json.loads(file.metadata()["graph"])
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        return cls(graph["steps"], graph["output"], tensors)


def _mutates(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _encoded(argument: object) -> Any:
    if isinstance(argument, list | tuple):
        return [_encoded(item) for item in argument]
    if isinstance(argument, Node):
        return {"value": argument.name}
    if isinstance(argument, _CONSTANTS):
        return {"torch": str(argument).removeprefix("torch.")}
    return {"torch": "cpu"} if isinstance(argument, torch.device) else argument


def _decoded(argument: Any, values: Mapping[str, Tensor]) -> Any:
    if isinstance(argument, list):
        return [_decoded(item, values) for item in argument]
    if not isinstance(argument, dict):
        return argument
    if "value" in argument:
        return values[argument["value"]]
    if argument["torch"] == "cpu":
        return torch.device("cpu")
    if not isinstance(constant := vars(torch).get(argument["torch"]), _CONSTANTS):
        raise ValueError(f"{argument['torch']!r} is not a type, layout or memory format")
    return constant


def _read_by(part: Any) -> list[str]:
    if isinstance(part, dict):
        return [part["value"]] if isinstance(part.get("value"), str) else _read_by(list(part.values()))
    return [name for item in part for name in _read_by(item)] if isinstance(part, list) else []
