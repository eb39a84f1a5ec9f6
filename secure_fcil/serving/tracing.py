"""Traces a trained model, from raw inputs to scores, into forms that need none of its code."""

import copy
import warnings

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from secure_fcil.errors import ConfigError
from secure_fcil.federation.scaling import standardiser
from secure_fcil.federation.trained import Trained
from secure_fcil.models.backbones import made_up_inputs
from secure_fcil.serving.graph import Graph, OperatorError

_TRACED_BATCH, _CHECKED_BATCHES = 2, (1, 3)
_TOLERANCE = 1e-3


class Whole(nn.Module):
    """Scaling, the frozen backbone and the predictor, on the CPU.

    Its outputs are `labels`, in the order of the class list, so that ties fall as they do in evaluation.
    """

    def __init__(self, trained: Trained) -> None:
        super().__init__()
        context = trained.program.context
        arrived = context.arrived(trained.task)
        self.labels, self.shape = sorted(arrived), context.schema.shape
        self._table = context.schema.kind == "table"
        self.dtype = torch.float64 if self._table else torch.float32
        self._order = torch.tensor(arrived).argsort()
        self._standardise = standardiser(trained.state) or Tensor.float
        self.ahead = copy.deepcopy(trained.ahead.module) if trained.ahead else nn.Identity()
        self.predictor = copy.deepcopy(trained.predictor())
        self.cpu().eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        if self._table:
            x = self._standardise(x).nan_to_num(0)
        return self.predictor(self.ahead(x)).index_select(1, self._order)

    def made_up(self, count: int) -> Tensor:
        return made_up_inputs(self.shape, count).to(self.dtype)


@torch.no_grad()
def trace(whole: Whole) -> tuple[Graph, ExportedProgram]:
    """The program is traced from the graph, so the two hold the same tensors and operators."""
    try:
        first = _exported(whole, whole.made_up(_TRACED_BATCH))
        try:
            graph = Graph.of(first)
        except OperatorError:
            # Torch warns about its own use of a deprecated class.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                graph = Graph.of(first.run_decompositions())
        for x in map(whole.made_up, _CHECKED_BATCHES):
            torch.testing.assert_close(graph(x.clone()), whole(x), rtol=_TOLERANCE, atol=_TOLERANCE)
        program = _exported(graph, whole.made_up(_TRACED_BATCH))
    except Exception as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"The model cannot be exported ({type(error).__name__}: {reason}). Its forward pass must use "
            "torch's own operators, draw no random numbers, not branch on a tensor's values, and take the "
            "batch size from x.shape[0], not from len(x)."
        ) from error
    # Example inputs would be stored as a pickle, and stack traces name this machine's folders.
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return graph, program


def _exported(module: nn.Module, x: Tensor) -> ExportedProgram:
    return torch.export.export(module, (x,), dynamic_shapes=({0: Dim("batch", min=1)},))
