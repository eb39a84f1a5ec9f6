"""NVIDIA FLARE's side of `benchmarks.encryption`: `flare.py UPDATES.npy` prints the figures of one round.

The encryptor, the aggregator, the decryptor and the serialiser are FLARE's own, with the context that its
provisioning builds. They are called as its runtime calls them, without the runtime.
"""

import json
import logging
import sys
import time

import numpy as np
import tenseal
from nvflare.apis.dxo import DXO, DataKind, MetaKey, from_shareable
from nvflare.apis.event_type import EventType
from nvflare.apis.fl_constant import ReservedKey
from nvflare.apis.fl_context import FLContext
from nvflare.app_common.app_constant import AppConstants
from nvflare.app_opt.he.homomorphic_encrypt import deserialize_nested_dict
from nvflare.app_opt.he.intime_accumulate_model_aggregator import HEInTimeAccumulateWeightedAggregator
from nvflare.app_opt.he.model_decryptor import HEModelDecryptor
from nvflare.app_opt.he.model_encryptor import HEModelEncryptor
from nvflare.fuel.utils import fobs
from nvflare.lighter.impl.he import HEBuilder


def one_round(updates: np.ndarray) -> dict[str, float]:
    builder, context = HEBuilder(), FLContext()
    builder.initialize(None, None)
    context.set_peer_context(FLContext())
    context.set_prop(AppConstants.CURRENT_ROUND, 0)
    encryptor, decryptor = HEModelEncryptor(encrypt_layers=["update"]), HEModelDecryptor()
    encryptor.tenseal_context = decryptor.tenseal_context = builder._context
    keyless = tenseal.context_from(builder.get_serialized_context())
    aggregator = HEInTimeAccumulateWeightedAggregator()
    aggregator.handle_event(EventType.START_RUN, context)

    start = time.process_time()
    for place, update in enumerate(updates):
        own = DXO(DataKind.WEIGHT_DIFF, {"update": update}, {MetaKey.NUM_STEPS_CURRENT_ROUND: 1})
        sealed = encryptor.process_dxo(own, own.to_shareable(), context)
        upload = fobs.dumps(sealed.data)
        sealed.data = deserialize_nested_dict(fobs.loads(upload), keyless)
        received = sealed.to_shareable()
        received.set_peer_props({ReservedKey.IDENTITY_NAME: f"site-{place}"})
        received.add_cookie(AppConstants.CONTRIBUTION_ROUND, 0)
        if not aggregator.accept(received, context):
            sys.exit("FLARE's aggregator refused an update.")
    mean = from_shareable(aggregator.aggregate(context))
    download = fobs.dumps(mean.data)
    for _ in updates:
        seen = decryptor.decryption(fobs.loads(download), {"update": True}, context)["update"]
    return {
        "seconds": time.process_time() - start,
        "uploaded": len(upload),
        "error": float(np.abs(np.array(seen) * len(updates) - updates.sum(0, dtype=np.float64)).max()),
    }


if __name__ == "__main__":
    logging.disable()  # Without the runtime, each event is logged as an error.
    print(json.dumps(one_round(np.load(sys.argv[1]))))
