"""Refuse encoders for which a Jacobian would understate what a release reveals."""

import torch
from torch import Tensor

from secure_fcil.errors import PrivacyError
from secure_fcil.privacy.dfil.encoders import Encoder, check_inputs, encode
from secure_fcil.privacy.dfil.watch import watch_forward
from secure_fcil.privacy.dpsgd.independence import check_per_example

_RECORDS = 3


def check_encoder(encoder: Encoder, example_inputs: Tensor) -> None:
    """Raise PrivacyError, naming the layer and the fix, unless the encoder is smooth, fixed and per record.

    The encoder must be in the mode in which it will release. `example_inputs` is a batch of at least one
    record; no message holds its values. The encoder and torch's generators are left as they were.
    """
    check_inputs(example_inputs)
    if len(example_inputs) == 0:
        raise ValueError("Checking an encoder needs at least one example input. A made-up one will do.")
    x = example_inputs.detach()[torch.arange(_RECORDS) % len(example_inputs)]
    watch_forward(encoder, x)
    # Equal examples would hide any mixing.
    x = x.lerp(torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x), 0.5)
    with torch.no_grad():
        encode(encoder, x)
        try:
            check_per_example(lambda x, _: encoder(x), x, torch.arange(_RECORDS), "the encoder")
        except PrivacyError as error:
            raise PrivacyError(
                "The encoder's output for a record changes with the other records, with its position or from "
                "call to call, so its own Jacobian does not bound what it reveals. Remove statistics over "
                "the batch, state and random numbers: compute each row from its own record and fixed weights."
            ) from error
