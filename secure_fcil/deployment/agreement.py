"""What a site agrees to, from its own files alone: the program, the members and the key."""

import json
from dataclasses import dataclass, replace

from secure_fcil.config import Config, DeploymentConfig
from secure_fcil.data.declared import declared_schema
from secure_fcil.deployment.key_file import KeyFile, trusted_key_file
from secure_fcil.deployment.site import Site, state_folder
from secure_fcil.errors import ConfigError, FederationError
from secure_fcil.federation.charter import Charter, Rules, task_term
from secure_fcil.federation.design import Design, design
from secure_fcil.federation.plan import upload_bytes

FORMAT_VERSION = 1


def designed(config: Config, deployment: DeploymentConfig) -> Design:
    if "attack_sample_bytes" not in config.federation.model_fields_set:
        # The sample holds exact sums, so a site keeps one only if it asks for that.
        federation = config.federation.model_copy(update={"attack_sample_bytes": 0})
        config = config.model_copy(update={"federation": federation})
    made = design(config, declared_schema(config.data), sites=deployment)
    largest = max(upload_bytes(made.program, current) for current in made.program.rounds)
    if largest > deployment.max_upload_bytes:
        raise ConfigError(
            f"An upload of this model takes {largest:,} bytes, more than deployment.max_upload_bytes = "
            f"{deployment.max_upload_bytes:,}. Raise it, or choose a smaller model."
        )
    return made


def public_charter(made: Design, deployment: DeploymentConfig) -> Charter:
    """Without the members and the key."""
    charter = made.program.charter(deployment.id, b"")
    # Sums and not a digest, since random weights differ in their last bits between processors.
    weights = [value.double() for value in made.backbone.module.state_dict().values()]
    sums = (sum(float(w.abs().sum()) for w in weights), sum(float(w.square().sum()) for w in weights))
    return replace(charter, terms={**charter.terms, "the backbone's weights": "{:.5g} {:.5g}".format(*sums)})


@dataclass(frozen=True)
class Agreement:
    """`keys` is None with encryption off."""

    design: Design
    charter: Charter
    keys: KeyFile | None

    @classmethod
    def of(cls, site: Site) -> Agreement:
        config, deployment = site.settings()
        if not deployment.members:
            raise ConfigError(
                "deployment.clients names no member. Run `secure-fcil provision` with the clients' requests, "
                "and give each client the configuration as it is then."
            )
        made = designed(config, deployment)
        keys = trusted_key_file(site, deployment) if made.program.config.privacy.encryption else None
        rules = Rules(
            # One who was added counts from when it has the key.
            members=frozenset(name for name in deployment.members if not keys or name in keys.recipients),
            holders=dict(zip(map(bytes.fromhex, keys.key_ids), keys.holders, strict=False)) if keys else {},
            **deployment.model_dump(include={"quorum", "silence", "gather", "deadline", "max_upload_bytes"}),
        )
        key_id = bytes.fromhex(keys.key_ids[-1]) if keys else b""
        return cls(made, replace(public_charter(made, deployment), key_id=key_id, rules=rules), keys)


def check_terms(site: Site, role: str, charter: Charter, begun: int) -> None:
    """Refuse a change to the settings under which the first `begun` tasks were begun."""
    path = site / state_folder(role, charter.run) / "terms.json"
    if not begun:
        return
    try:
        stored = json.loads(path.read_bytes())
        later = set(map(task_term, range(begun, stored["tasks"])))
        changed = [p for p, was in stored["terms"].items() if p not in later and charter.terms.get(p) != was]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise FederationError(f"{path} is missing or damaged. Restore it from a backup.") from error
    if changed:
        raise ConfigError(
            f"The federation began under other settings for: {', '.join(changed)}. Undo the change or, to "
            "start again, give every site a new deployment.id."
        )


def keep_terms(site: Site, role: str, charter: Charter, exchanges: int, tasks: int = 0) -> None:
    """As `check_terms`, once so many `exchanges` or `tasks` were made, and then store the present terms."""
    check_terms(site, role, charter, max(tasks, charter.task_of(exchanges - 1) + 1 if exchanges else 0))
    fields = {"format_version": FORMAT_VERSION, "terms": charter.terms, "tasks": len(charter.ends)}
    site.write(f"{state_folder(role, charter.run)}/terms.json", json.dumps(fields, indent=2).encode())
