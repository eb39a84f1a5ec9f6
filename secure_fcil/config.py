"""The typed configuration. docs/configuration.md describes every key."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

MAX_CLIENTS = 1000
MAX_CATEGORIES = 1000


def _whole_number_as_text(value: Any) -> Any:
    return str(value) if type(value) is int else value


def _off_as_none(value: Any) -> Any:
    return None if value == "off" else value


def _all_as_most(value: Any) -> Any:
    return MAX_CLIENTS if value == "all" else value


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (
        re.fullmatch(r"[A-Za-z0-9_.-]+|\[[0-9A-Fa-f:.]+\]", host)
        and port.isdecimal()
        and 0 < int(port) < 2**16
    ):
        raise ValueError("it must be a host and a port, such as fcil.example.org:8443 or [::1]:8443")
    return host.strip("[]"), int(port)


def _address(value: str) -> str:
    host_and_port(value)
    return value


def _host(value: str) -> str:
    if not re.fullmatch(r"(\*\.)?[A-Za-z0-9_.-]+|[0-9A-Fa-f.]*(:[0-9A-Fa-f.]*){2,}", value):
        raise ValueError("it must be a DNS name or an IP address, without a port")
    return value


Address = Annotated[str, AfterValidator(_address)]
Seconds = Annotated[float, Field(gt=0, le=1e8)]
Name = Annotated[str, BeforeValidator(_whole_number_as_text), Field(min_length=1)]
Dfil = Annotated[float, Field(ge=1e-9, le=1e9)]
Off = BeforeValidator(_off_as_none)


class Section(BaseModel):
    """A table of the configuration: frozen, without unknown keys, and with no guessing of types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Scale(Section):
    """A numeric column's declared mean and standard deviation."""

    mean: float
    std: PositiveFloat


class DataConfig(Section):
    train: str = Field(min_length=1)
    test: str | None = None
    public: bool = False
    holdout: float = Field(0.2, gt=0, lt=1)
    validate_on_holdout: bool = False
    classes: list[Name] | None = None
    label: str | None = None
    ignore: list[str] = []
    categorical: list[str] = []
    numeric: list[str] = []
    categories: dict[str, Annotated[list[Name], Field(min_length=1, max_length=MAX_CATEGORIES)]] = {}
    open_categories: list[str] = []
    vector_length: int | None = Field(None, ge=1, le=2**24)
    skip_classes: list[Name] = []
    scale: dict[str, Scale] = {}
    decimal: Literal[".", ","] | None = None
    image_size: int | None = Field(None, ge=4, le=1024)
    channels: Literal[1, 3] | None = None


class TasksConfig(Section):
    count: PositiveInt | None = None
    sizes: list[PositiveInt] | None = Field(None, min_length=1)
    classes: list[Annotated[list[Name], Field(min_length=1)]] | None = Field(None, min_length=1)
    order: list[PositiveInt] | None = Field(None, min_length=1)
    returning: Literal["same", "new"] = "same"

    @model_validator(mode="after")
    def _one_definition(self) -> Self:
        if sum(value is not None for value in (self.count, self.sizes, self.classes)) != 1:
            raise ValueError("give exactly one of count, sizes and classes, such as count = 5")
        return self


class SplitConfig(Section):
    clients: int = Field(3, ge=1, le=MAX_CLIENTS)
    scheme: Literal["iid", "dirichlet", "quantity", "asynchronous"] = "dirichlet"
    beta: PositiveFloat = 0.5
    alpha: PositiveInt = 2
    gamma: float = Field(0.5, ge=0, le=1)


class ModelConfig(Section):
    backbone: str = Field("identity", min_length=1)
    width: PositiveInt | None = None
    resolution: int | None = Field(None, ge=4, le=1024)
    frozen: bool = False


class MethodConfig(Section):
    """The method's name. Its other keys are checked against that method's own settings."""

    model_config = ConfigDict(extra="allow")

    name: str = "analytic"


class PrivacyConfig(Section):
    encryption: bool = True
    epsilon: Annotated[Annotated[float, Field(ge=0.01, le=1000)] | None, Off] = None
    delta: float = Field(1e-5, ge=1e-10, le=0.01)
    public_counts: bool = False
    dfil: Annotated[Dfil | None, Off] = None
    dfil_by_client: dict[str, Dfil] = {}
    dfil_scope: Literal["run", "release"] = "run"
    dfil_statistic: Literal["max", "mean"] = "max"

    @property
    def uses_dfil(self) -> bool:
        return self.dfil is not None or bool(self.dfil_by_client)


class FederationConfig(Section):
    clients_per_round: PositiveInt | None = None
    max_records: int = Field(1_000_000, ge=1, le=1_000_000_000)
    port: int = Field(0, ge=0, le=65535)
    timeout: float | None = Field(None, gt=0, le=1e6)
    threads: int | None = Field(None, ge=1, le=1024)
    workers: int | None = Field(None, ge=1, le=MAX_CLIENTS)
    attack_sample_bytes: int = Field(2**26, ge=0, le=2**33)


class DeploymentConfig(Section):
    """docs/operations.md describes each key."""

    id: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    confirmed: bool = False
    address: Address
    listen: Address | None = None
    names: list[Annotated[str, AfterValidator(_host)]] = []
    clients: list[Name] = []
    revoked: list[Name] = []
    quorum: Annotated[int, BeforeValidator(_all_as_most), Field(ge=1, le=MAX_CLIENTS)] = 3
    silence: Seconds = 600
    gather: Seconds = 86_400
    deadline: Seconds | None = None
    max_clients: int = Field(16, ge=1, le=MAX_CLIENTS)
    max_upload_bytes: int = Field(2**31, ge=1, le=2**33)
    planned_classes: PositiveInt
    planned_tasks: PositiveInt

    @property
    def listening(self) -> str:
        return self.listen or f"0.0.0.0:{host_and_port(self.address)[1]}"

    @property
    def members(self) -> list[str]:
        return [client for client in self.clients if client not in self.revoked]

    @model_validator(mode="after")
    def _clients_fit(self) -> Self:
        if len(set(self.clients)) < len(self.clients):
            raise ValueError("clients has a name twice. List each once")
        if len(self.clients) > self.max_clients:
            raise ValueError(
                f"there are {len(self.clients)} clients, revoked ones included, and max_clients = "
                f"{self.max_clients}. It can be raised only before the first round"
            )
        return self


class Config(Section):
    seed: int = Field(42, ge=0, lt=2**63)
    device: str = Field("cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    data: DataConfig
    tasks: TasksConfig
    split: SplitConfig = SplitConfig()
    model: ModelConfig = ModelConfig()
    method: MethodConfig = MethodConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    federation: FederationConfig = FederationConfig()
    deployment: DeploymentConfig | None = None

    @model_validator(mode="after")
    def _sample_fits(self) -> Self:
        sampled = self.federation.clients_per_round
        if sampled is not None and sampled > self.split.clients:
            raise ValueError(
                f"federation.clients_per_round = {sampled} is more than split.clients = {self.split.clients}"
            )
        return self
