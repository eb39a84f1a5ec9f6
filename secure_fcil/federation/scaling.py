"""Standardises a table's numeric columns across the federation, before the first task.

Uploads: for each column without a declared scale, the sum and the number of filled cells; then the sum of
squared distances from the mean. An empty cell becomes the mean.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from secure_fcil.config import Scale
from secure_fcil.data.schema import Schema
from secure_fcil.errors import PrivacyError
from secure_fcil.methods.interface import Exchange, State, Totals
from secure_fcil.privacy.fixed_point import Sum
from secure_fcil.privacy.releases import PrivateData, Statistic

_COLUMNS = Statistic(name="column statistics", share=1.0)


class Scaling:
    """The steps of a method, without the model. Its exchanges cover all of a client's records."""

    def __init__(self, schema: Schema, declared: Mapping[str, Scale], private: bool) -> None:
        columns = schema.numeric_columns
        self._declared = [declared.get(name, Scale(mean=0.0, std=1.0)) for name in columns]
        self._measured = [index for index, name in enumerate(columns) if name not in declared]
        if private and self._measured:
            names = [columns[index] for index in self._measured]
            raise PrivacyError(
                f"Under privacy.epsilon a table's scaling must be public, but {len(names)} numeric columns "
                f"have none: {', '.join(map(repr, names[:20]))}. Declare a rough one for each from general "
                f'knowledge, under [data.scale]: "{names[0]}" = {{ mean = 50, std = 15 }}.'
            )

    def initial_state(self) -> State:
        if not self._declared:
            return {}
        values = torch.tensor([[scale.mean, scale.std] for scale in self._declared], dtype=torch.float64)
        return {"scale.mean": values[:, 0].clone(), "scale.std": values[:, 1].clone()}

    def plan(self) -> list[Exchange]:
        # Wide enough for any unit of measurement: 2**-200 to 2**200.
        sums = {
            "columns": Sum((2, len(self._measured)), 2.0**200, 400, "Rescale the table's largest column.")
        }
        names = ["column means", "column deviations"] if self._measured else []
        return [Exchange(name, 0, sums, (_COLUMNS,)) for name in names]

    def client_step(self, exchange: Exchange, state: State, data: PrivateData, local: State) -> State:
        def factors(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            values = x[:, self._measured] - state["scale.mean"][self._measured].to(x.device)
            terms = values if exchange.name == "column means" else values**2
            return x.new_ones(len(x), 1), torch.cat([terms.nan_to_num(0), ~values.isnan()], dim=1)

        return {"columns": data.sum(_COLUMNS, factors).view(2, -1)}

    def aggregate(self, exchange: Exchange, state: State, totals: Totals) -> State:
        average = totals["columns"][0] / totals["columns"][1].clamp(min=1)
        mean, std = state["scale.mean"].clone(), state["scale.std"].clone()
        if exchange.name == "column means":
            mean[self._measured] = average
        else:
            # What is left of a constant column is rounding error, which must not be blown up.
            varies = average.sqrt() > 1e-14 * mean[self._measured].abs()
            std[self._measured] = torch.where(varies, average.sqrt(), 1.0)
        return {"scale.mean": mean, "scale.std": std}


def standardiser(state: State) -> partial[Tensor] | None:
    """The transform that a table's records take, or None for other data."""
    return partial(_standardise, state["scale.mean"], state["scale.std"]) if "scale.mean" in state else None


def _standardise(mean: Tensor, std: Tensor, x: Tensor) -> Tensor:
    numeric = ((x[:, : len(mean)] - mean) / std).nan_to_num(0)
    return torch.cat([numeric, x[:, len(mean) :]], dim=1).float()
