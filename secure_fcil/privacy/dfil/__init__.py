"""Noise on an encoder's output that bounds each record's diagonal Fisher information leakage (dFIL).

For a release h(x) + N(0, s^2 I) of x in R^d, with Jacobian J, dFIL = |J|_F^2 / (d s^2). A record's "trace"
is |J|_F^2, the trace of J^T J.
"""

from secure_fcil.privacy.dfil.calibration import Calibration, calibrate
from secure_fcil.privacy.dfil.encoders import Encoder
from secure_fcil.privacy.dfil.mechanism import release
from secure_fcil.privacy.dfil.preflight import check_encoder
from secure_fcil.privacy.dfil.traces import estimated_traces, exact_traces, trace_penalty

__all__ = [
    "Calibration",
    "Encoder",
    "calibrate",
    "check_encoder",
    "estimated_traces",
    "exact_traces",
    "release",
    "trace_penalty",
]
