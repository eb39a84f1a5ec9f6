"""What a method may ask of private data: the releases that it declares, and the handle's verbs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]
"""(inputs, labels) -> one loss per record, of shape [B]."""

Factors = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""(inputs, labels) -> ([B, a], [B, b]). A record's statistic is the outer product of its two rows."""


@dataclass(frozen=True, kw_only=True)
class Count:
    """The number of records in the task. Under DP, `share` is its weight in the split of the budget."""

    name: str = "record count"
    share: float


@dataclass(frozen=True, kw_only=True)
class Statistic:
    """A sum over records. Under DP each record's term is scaled down to at most `clip_norm` in L2.

    With `once`, a record that took part in an earlier task is left out, so running totals count it once.
    Each record is in the sum with the chance `sample_rate`, for which the accountant gives no credit.
    Terms are computed for at most `batch_size` records at a time.
    """

    name: str
    share: float
    clip_norm: float = 1.0
    once: bool = False
    sample_rate: float = 1.0
    batch_size: int = 1024


@dataclass(frozen=True, kw_only=True)
class Sgd:
    """Training without DP: `epochs` shuffled passes in batches of at most `batch_size`.

    A step's whole gradient, the penalty's included, is shortened to `max_gradient_norm`.
    """

    name: str
    epochs: int
    batch_size: int
    learning_rate: float
    momentum: float = 0.0
    weight_decay: float = 0.0
    max_gradient_norm: float | None = None


@dataclass(frozen=True, kw_only=True)
class PrivateSgd:
    """Training under DP: `steps` steps, each on a Poisson sample. Neither depends on the data's size.

    Where records are too few for the noise, steps are shortened so that the noise moves a weight by a
    deviation of at most `max_step_noise` a step.
    """

    name: str
    share: float
    steps: int
    sample_rate: float
    clip_norm: float
    learning_rate: float
    max_step_noise: float
    momentum: float = 0.0
    weight_decay: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Encodings:
    """An encoder's output for single records: all of the task's, or a random `per_class` of each class.

    With `once`, a record that took part in an earlier task is left out.
    """

    name: str
    per_class: int | None = None
    once: bool = False


class Encoded(NamedTuple):
    """Float32 encodings and their labels, on the CPU, and the deviation of the dFIL noise in them."""

    values: Tensor
    labels: Tensor
    noise_std: float


Training = Sgd | PrivateSgd
Release = Count | Statistic | Training | Encodings


class PrivateData(Protocol):
    """A client's records of one task. What a verb returns is already noised and charged.

    Each call names a release that the exchange declared, once. A callback sees private records: it must
    compute each row from that record alone, and keep nothing.
    """

    client: int
    """This client's place among the federation's, from 0."""

    dfil: float | None
    """This client's dFIL target for each call of `rows`, or None without dFIL."""

    def rows(self, release: Encodings, encoder: Callable[[Tensor], Tensor]) -> Encoded:
        """Encodings of single records, with calibrated noise if dFIL is on. Refused under DP.

        Under dFIL the encoder must be smooth and deterministic, and start from the inputs themselves.
        """

    def retain(self, kept: Tensor, values: Tensor | None = None) -> None:
        """Tell `attack` that only these of the rows are stored or sent: as `values`, if they are rounded."""

    def count(self, release: Count) -> float:
        """The number of records. Under DP it is noised, and then raised to zero if negative."""

    def sum(self, release: Statistic, factors: Factors) -> Tensor:
        """The float64 [a, b] sum over records of the outer product of `factors`, on the CPU."""

    def noise_std(self, release: Statistic) -> float:
        """The deviation of the noise in each value that `sum` returns. It is public, and 0 without DP."""

    def fit(
        self,
        release: Training,
        model: nn.Module,
        loss: Loss,
        *,
        count: float,
        penalty: Callable[[], Tensor] | None = None,
        encode: Callable[[Tensor], Tensor] | None = None,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        """Train `model` in place on the mean of `loss`, plus a `penalty` that reads no private data.

        `count` is what `count` returned for this task; DP-SGD divides by it. `encode` is a fixed function
        of each input, such as a frozen backbone: it runs once, and `loss` gets its outputs.
        `after_step` may change the weights, but reads no private data either.
        """
