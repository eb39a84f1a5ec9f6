"""The server over real gRPC on loopback, against clients that make mistakes."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from secure_fcil.errors import FederationError, UploadError
from secure_fcil.federation import server as server_module
from secure_fcil.federation.charter import Charter, Round
from secure_fcil.federation.checkpoints import Checkpoints
from secure_fcil.federation.server import Server
from secure_fcil.privacy import ckks
from secure_fcil.privacy.fixed_point import Layout, Sum
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import EncryptedSeal, PlainSeal
from secure_fcil.transport.certificates import Authority
from secure_fcil.transport.grpc_link import GrpcLink
from secure_fcil.transport.grpc_server import serve
from secure_fcil.transport.v1.federation_pb2 import (
    KIND_AGGREGATE,
    KIND_CONTRIBUTE,
    KIND_DONE,
    PullRequest,
    Upload,
)

HOST = "127.0.0.1"
KEY = FederationKey()
# More than gRPC's default limit of 4 MB for one message.
LAYOUT = Layout({"a": Sum((600_000,), 8.0)}, ckks.digit_bits(2))
CHARTER = Charter(
    "run",
    ("ann", "bob"),
    2,
    {"model": "1"},
    KEY.id,
    (Round("the round", LAYOUT, frozenset(["ann", "bob"]), 0),),
)
SEAL = EncryptedSeal(KEY, "run", 2)
HEADER = Upload(kind=KIND_CONTRIBUTE, exchange=0, key_id=KEY.id)
ANSWER = Upload(kind=KIND_AGGREGATE, exchange=0, key_id=KEY.id, state_blocks=2, carry_blocks=2)
STATE, LATE = (SEAL.seal_state([text], 1, "state") for text in (b"state", b"late"))
ONES, TWOS = (list(SEAL.seal_sums({"a": np.full(600_000, value)}, LAYOUT, 0)) for value in (1.0, 2.0))


class Federation:
    def __init__(self, stack, folder, charter):
        self._stack, self.authority, self.checkpoints = stack, Authority(), Checkpoints(folder)
        server = Server(charter, self.checkpoints, None)
        self.port = stack.enter_context(serve(server, self.authority.server([HOST]), f"{HOST}:0", 2))
        self.running = stack.enter_context(ThreadPoolExecutor(1)).submit(server.run, lambda done: None)
        stack.callback(server.stop, "The test is over.")

    def link(self, name, identity=None):
        link = GrpcLink(f"{HOST}:{self.port}", identity or self.authority.client(name))
        return self._stack.enter_context(closing(link))

    def joined(self, name):
        link = self.link(name)
        link.join(CHARTER.join_request(name))
        return link

    def assert_total_is_untouched(self):
        ann, bob = self.joined("ann"), self.joined("bob")
        ann.push(HEADER, ONES)
        bob.push(HEADER, TWOS)
        work, blocks = ann.pull(PullRequest())
        assert work.kind == KIND_AGGREGATE
        assert (LAYOUT.decode(SEAL.open_total(blocks, LAYOUT, 0, 2), "a") == 3).all()


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:
        yield lambda charter=CHARTER: Federation(stack, tmp_path, charter)


def test_bad_uploads_are_refused_and_change_nothing(start):
    federation = start()
    ann = federation.joined("ann")
    plain = list(PlainSeal().seal_sums({"a": np.ones(600_000)}, LAYOUT, 0))
    for header, blocks, error, message in [
        (HEADER, [*TWOS[:-1], TWOS[-1][:1000]], UploadError, "truncated"),
        (HEADER, TWOS[:-1], UploadError, "cut off"),
        (HEADER, TWOS + TWOS[:1], UploadError, "more than"),
        (HEADER, plain, UploadError, "ciphertext"),
        (Upload(kind=KIND_CONTRIBUTE), plain, FederationError, "takes no plaintext"),
        (
            Upload(kind=KIND_CONTRIBUTE, key_id=FederationKey().id),
            TWOS,
            FederationError,
            "not this federation's",
        ),
        (Upload(kind=KIND_CONTRIBUTE, exchange=7, key_id=KEY.id), TWOS, UploadError, "not asked"),
        (ANSWER, STATE * 2, UploadError, "not asked"),
    ]:
        with pytest.raises(error, match=message):
            ann.push(header, blocks)
    federation.assert_total_is_untouched()


def test_an_upload_counts_once(start):
    federation = start()
    federation.joined("ann").push(HEADER, ONES)
    federation.joined("ann").push(HEADER, TWOS)
    federation.assert_total_is_untouched()


def test_only_members_that_agree_are_admitted(start):
    federation = start()
    foreign = replace(Authority().client("ann"), authority=federation.authority.client("ann").authority)
    for link, charter, message in [
        (federation.link("ann", foreign), CHARTER, "this federation's authority"),
        (federation.link("ann", Authority().client("ann")), CHARTER, "this federation's authority"),
        (federation.link("eve"), CHARTER, "'eve', who is not a member"),
        (federation.link("ann"), replace(CHARTER, key_id=FederationKey().id), "not this federation's"),
        (federation.link("ann"), replace(CHARTER, key_id=b""), "takes no plaintext"),
        (federation.link("ann"), replace(CHARTER, terms={"model": "2"}), "disagree on: model"),
        (federation.link("ann"), replace(CHARTER, run="other"), "another run"),
    ]:
        with pytest.raises(FederationError, match=message):
            link.join(charter.join_request("ann"))
    with pytest.raises(FederationError, match="has not joined"):
        federation.link("eve").push(HEADER, ONES)
    federation.assert_total_is_untouched()


def test_a_total_goes_unchanged_to_another_client_if_the_first_is_silent(start, monkeypatch):
    monkeypatch.setattr(server_module, "LEASE_SECONDS", 0.05)
    monkeypatch.setattr(server_module, "POLL_SECONDS", 0.05)
    federation = start()
    links = [federation.joined(name) for name in CHARTER.clients]
    totals = []
    for link, upload in zip(links, (ONES, TWOS), strict=True):
        link.push(HEADER, upload)
    for link in links:
        while (pulled := link.pull(PullRequest()))[0].kind != KIND_AGGREGATE:
            pass
        totals.append(list(pulled[1]))
    assert totals[0] == totals[1]

    links[1].push(ANSWER, STATE * 2)
    links[0].push(ANSWER, LATE * 2)
    while (pulled := links[0].pull(PullRequest()))[0].kind != KIND_DONE:
        pass
    assert list(pulled[1]) == federation.checkpoints.latest().state == STATE


def test_a_timeout_names_who_is_missing(start):
    federation = start(replace(CHARTER, timeout=0.01))
    with pytest.raises(FederationError, match=r"No answer from ann, bob .* in the round"):
        federation.running.result()


def test_a_busy_port_is_a_clear_error(start):
    port = start().port
    with (
        pytest.raises(FederationError, match=f"{port}: the port is in use"),
        serve(None, Authority().server([HOST]), f"{HOST}:{port}", 1),
    ):
        pass
