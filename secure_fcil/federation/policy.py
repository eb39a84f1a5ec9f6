"""Whether a method's plan fits the privacy settings. What does not is refused before round one."""

from collections.abc import Sequence
from typing import Any

from secure_fcil.config import Config
from secure_fcil.errors import ConfigError, PrivacyError, suggest
from secure_fcil.methods.interface import Exchange, Method
from secure_fcil.privacy.releases import Encodings


def fitted(
    config: Config, method: Method[Any], exchanges: Sequence[Exchange], clients: Sequence[str]
) -> Config:
    """The configuration as it will apply: a plan without sums has nothing to encrypt."""
    privacy, name = config.privacy, config.method.name
    for client in privacy.dfil_by_client.keys() - set(clients):
        raise ConfigError(
            f"privacy.dfil_by_client names {client!r}, who is no client. {suggest(client, clients)}"
        )
    with_rows = [exchange for exchange in exchanges if exchange.sends_rows]
    encodes = any(isinstance(release, Encodings) for exchange in exchanges for release in exchange.reads)
    if privacy.epsilon is not None and (with_rows or encodes or "dp" not in method.protections):
        raise PrivacyError(
            f"DP cannot cover {name}, because {method.refusal('dp')}. Set "
            'privacy.epsilon = "off", or choose a method for which `secure-fcil methods` lists dp.'
        )
    if privacy.uses_dfil and not encodes:
        raise PrivacyError(
            f"privacy.dfil would protect nothing: with these settings {name} makes no encodings of single "
            'records. Set dfil = "off", and use privacy.epsilon for a formal guarantee.'
        )
    if with_rows and "dfil" not in privacy.model_fields_set:
        raise PrivacyError(
            f"{name} sends the server {', '.join(map(repr, with_rows[0].uploads))} for every record, which "
            'encryption cannot cover. Set privacy.dfil to a number for noise on them, or to "off" for none.'
        )
    if not privacy.encryption:
        return config
    if len(with_rows) == len(exchanges):
        return config.model_copy(update={"privacy": privacy.model_copy(update={"encryption": False})})
    if not all(exchange.summed for exchange in exchanges) or "encryption" not in method.protections:
        summed = next((exchange for exchange in exchanges if exchange.summed), exchanges[0])
        raise PrivacyError(
            f"Encryption cannot cover {name}, because {method.refusal('encryption')}. So the server would "
            f"read the sums of {summed.name!r}. Set privacy.encryption = false"
            + (" or declare [data.scale]." if all(each.sends_rows for each in method.plan(0)) else ".")
        )
    return config
