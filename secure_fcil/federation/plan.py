"""What a run will send, what protects it and what it costs, from the program alone."""

from collections import Counter

from pydantic import BaseModel

from secure_fcil.federation.charter import Round
from secure_fcil.federation.design import Design
from secure_fcil.federation.program import Program
from secure_fcil.privacy import ckks
from secure_fcil.privacy.accounting import epsilon_of
from secure_fcil.privacy.calibration import Budget, history_of
from secure_fcil.privacy.fixed_point import Layout
from secure_fcil.privacy.releases import Count, PrivateSgd, Release, Statistic
from secure_fcil.privacy.rows import RowsLayout
from secure_fcil.privacy.totals import ciphertext_count


class PlannedUpload(BaseModel):
    """One kind of exchange. `values` and `size` (in bytes) are one client's, in the largest of them.

    With `per_record`, they are for each record that it sends.
    """

    exchange: str
    contents: list[str]
    times: int
    values: int
    size: int
    per_record: bool
    protection: str


class PlannedRelease(BaseModel):
    """`steps` counts the noisy steps in one record's life. `epsilon_alone` is their cost without the rest."""

    name: str
    share: float
    steps: int
    sample_rate: float
    clip_norm: float
    noise_multiplier: float
    epsilon_alone: float


class Plan(BaseModel):
    """`epsilon` is what the costliest record will have spent. `bytes_up` counts all clients' sums.

    `dfil` is the largest cap on a record's total, and `dfil_releases` the most releases that share it.
    """

    method: str
    clients: int
    tasks: list[list[str]]
    encrypted: bool
    epsilon: float | None
    delta: float | None
    dfil: float | None
    dfil_releases: int
    uploads: list[PlannedUpload]
    releases: list[PlannedRelease]
    bytes_up: int
    public: list[str]
    limits: list[str]


def make_plan(experiment: Design) -> Plan:
    program = experiment.program
    context, budget = program.context, program.budget
    fisher = [found for client in program.clients if (found := program.fisher_budget(client))]
    sums = [current for current in program.rounds if isinstance(current.layout, Layout)]
    return Plan(
        method=program.config.method.name,
        clients=len(program.clients),
        tasks=[[context.schema.classes[label] for label in task] for task in context.curriculum.tasks],
        encrypted=program.config.privacy.encryption,
        epsilon=max((spent for _, spent in budget.planned), default=0.0) if budget else None,
        delta=budget.delta if budget else None,
        dfil=max(own.cap for own in fisher) if len(fisher) == len(program.clients) else None,
        dfil_releases=fisher[0].releases if fisher else 0,
        uploads=_uploads(program),
        releases=_releases(program, budget) if budget else [],
        bytes_up=sum(upload_bytes(program, current) * len(current.contributors) for current in sums),
        public=experiment.public,
        limits=[*_limits(program), *experiment.notes],
    )


def upload_bytes(program: Program, current: Round) -> int:
    if isinstance(current.layout, RowsLayout):
        return current.layout.row_bytes
    if program.config.privacy.encryption:
        return ciphertext_count(current.layout) * ckks.UPLOAD_BYTES
    return sum(piece.size * piece.dtype.itemsize for piece in current.layout.pieces)


def _uploads(program: Program) -> list[PlannedUpload]:
    privacy = program.config.privacy
    kinds: dict[str, list[int]] = {}
    for index, exchange in enumerate(program.exchanges):
        kinds.setdefault(exchange.name.partition(",")[0], []).append(index)
    uploads = []
    for kind, indices in kinds.items():
        index = max(indices, key=lambda index: upload_bytes(program, program.rounds[index]))
        exchange = program.exchanges[index]
        exact = privacy.public_counts and all(isinstance(release, Count) for release in exchange.reads)
        layers = {"TLS": True, "encryption": privacy.encryption, "DP": program.budget and not exact}
        layers["dFIL"] = exchange.sends_rows and privacy.dfil is not None
        uploads.append(
            PlannedUpload(
                exchange=kind,
                contents=list(exchange.uploads),
                times=len(indices),
                values=sum(declared.size for declared in exchange.uploads.values()),
                size=upload_bytes(program, program.rounds[index]),
                per_record=exchange.sends_rows,
                protection=", ".join(name for name, on in layers.items() if on),
            )
        )
    return uploads


def _releases(program: Program, budget: Budget) -> list[PlannedRelease]:
    repeats: Counter[Release] = Counter()
    for life in program.lives():
        repeats |= life
    charged = [r for r in budget.noise_multipliers if isinstance(r, Count | Statistic | PrivateSgd)]
    releases = []
    for release in sorted(charged, key=lambda release: (-release.share, release.name)):
        history = history_of(Counter({release: repeats[release]}), budget.noise_multipliers)
        ((mechanism, steps),) = history.items()
        releases.append(
            PlannedRelease(
                name=release.name,
                share=release.share / sum(other.share for other in charged),
                steps=steps,
                sample_rate=mechanism.sample_rate,
                clip_norm=1.0 if isinstance(release, Count) else release.clip_norm,
                noise_multiplier=mechanism.noise_multiplier,
                epsilon_alone=epsilon_of(history, delta=budget.delta),
            )
        )
    return releases


def _limits(program: Program) -> list[str]:
    limits = []
    if program.config.privacy.encryption:
        limits.append(
            "The server is trusted to follow the protocol. It holds no key, but together with any one client "
            "it can read every upload."
        )
    else:
        limits.append("Encryption is off: the server reads each client's uploads and the model.")
    if any(exchange.sends_rows for exchange in program.exchanges):
        limits.append("Labels and the number of records go to the server in the clear.")
    if program.config.privacy.uses_dfil:
        limits.append(
            "dFIL bounds only an unbiased attacker's mean error on the noised encodings. One with prior "
            "knowledge can do far better, and it does not cover what trained weights reveal."
        )
    if program.budget:
        limits.append(
            "Each client adds its own full noise, so epsilon holds against the server and all other clients "
            "together. It covers one row or image in this run, not one person, and not the run's folder."
        )
        return limits
    limits.append(
        "DP is off: whoever reads a total sees the exact statistics of a class that one client alone holds, "
        "and the model may reveal its records. Set privacy.epsilon to bound that."
    )
    if min(len(current.contributors) for current in program.rounds) <= 2:
        limits.append("Some totals have at most two contributors, so they give a client's upload away.")
    return limits
