"""Blocks as a stream of frames of about 1 MiB, and the channel options of both sides."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from secure_fcil.errors import UploadError
from secure_fcil.transport.v1.federation_pb2 import UploadFrame, WorkFrame

# Raise this whenever parties of two versions could no longer work together.
PROTOCOL = 1
FRAME_BYTES = 2**20
MAX_STATE_BLOCKS = 8192


_BOTH_SIDES = [
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.ping_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]
CLIENT_OPTIONS = [
    *_BOTH_SIDES,
    # gRPC would otherwise send even loopback traffic to $http_proxy.
    ("grpc.enable_http_proxy", 0),
    # Transparent retries would keep a copy of each upload.
    ("grpc.enable_retries", 0),
    # By default a channel waits up to two minutes before it dials again.
    ("grpc.max_reconnect_backoff_ms", 3_000),
]
SERVER_OPTIONS = [
    *_BOTH_SIDES,
    # Below the clients' interval, or the server would hang up on them for pinging.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # Two servers would otherwise share a port without an error.
    ("grpc.so_reuseport", 0),
    ("grpc.server_handshake_timeout_ms", 20_000),
]


def to_frames[Frame: (WorkFrame, UploadFrame)](
    frame_type: type[Frame], header: Any, blocks: Iterable[bytes]
) -> Iterator[Frame]:
    frame, size = frame_type(header=header), 0
    for block in blocks:
        frame.blocks.append(block)
        size += len(block)
        if size >= FRAME_BYTES:
            yield frame
            frame, size = frame_type(), 0
    if frame.blocks or frame.HasField("header"):
        yield frame


def from_frames[Frame: (WorkFrame, UploadFrame)](frames: Iterator[Frame]) -> tuple[Any, Iterator[bytes]]:
    first = next(frames, None)
    if first is None or not first.HasField("header"):
        raise UploadError("The message has no header.")
    return first.header, (block for frame in chain([first], frames) for block in frame.blocks)
