"""Strangers, impostors and malformed messages neither get in nor stop the round."""

import socket
import threading
from contextlib import ExitStack, closing, suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given, settings
from hypothesis import strategies as st

import secure_fcil
from secure_fcil.deployment import credentials, provisioning
from secure_fcil.deployment.agreement import Agreement
from secure_fcil.deployment.dialling import dial
from secure_fcil.deployment.site import Site
from secure_fcil.errors import FederationError, UploadError
from secure_fcil.transport.calls import CALLS_PER_CLIENT
from secure_fcil.transport.framing import CLIENT_OPTIONS
from secure_fcil.transport.grpc_link import GrpcLink
from secure_fcil.transport.grpc_server import SERVICE, SPARE_CONNECTIONS
from secure_fcil.transport.v1.federation_pb2 import JoinRequest, PullRequest, Upload, UploadFrame
from tests.deployment.sites import HOST, NAMES, Federation, until
from tests.support import assert_same

CALLS = ["Join", "Pull", "Push", "Beat", "Leave", "Status"]
NUMBERS = st.sampled_from([0, 0, 0, 1, 2, 3, 8192, 2**31 - 1])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("unbroken")) as federation:
        return federation.start().finish().model()


@pytest.fixture
def federation(tmp_path, unbroken):
    """In its first round, which waits for Cat. Dan was revoked. Afterwards it must end as if undisturbed."""
    with Federation(tmp_path, names=(*NAMES, "dan")) as made:
        made.names.remove("dan")
        for name in ("hub", *NAMES):
            secure_fcil.revoke("dan", made / name)
        made.rotate()
        made.start("hub", "ann", "bob").until_state("uploaded", "ann", "bob")
        yield made
        assert_same(made.start("cat").finish().model(), unbroken)
        assert not made.events("hub", "A call failed")


def channel(federation, name):
    identity = credentials.identity_of(Site(federation / name))
    keys = grpc.ssl_channel_credentials(identity.authority, identity.private_key, identity.certificate)
    return grpc.secure_channel(federation.address, keys, CLIENT_OPTIONS)


def test_revoked_clients_impostors_and_the_operator_cannot_take_part(federation):
    hub = Site(federation / "hub")
    charter = Agreement.of(hub).charter
    for identity, message in [
        (credentials.identity_of(Site(federation / "dan")), "'dan' was revoked"),
        (provisioning._authority(hub).client("cat"), "no member of that name has its keys"),
        (credentials.identity_of(hub), "not a member|has not joined"),
    ]:
        with closing(GrpcLink(federation.address, identity)) as link:
            for call in (
                lambda: link.join(charter.join_request("cat")),
                lambda: link.pull(PullRequest()),
                lambda: link.push(Upload(kind=1, key_id=charter.key_id), [b"x"]),
                link.beat,
            ):
                with pytest.raises(FederationError, match=message):
                    call()
    assert federation.standings()["cat"]["state"] == "has not connected"


def test_malformed_messages_from_a_member_change_nothing(federation):
    charter = Agreement.of(Site(federation / "cat")).charter
    keys = st.sampled_from([charter.key_id, charter.key_id, b"", b"other"])
    blocks = st.lists(st.binary(max_size=64) | st.just(b"^\xa1\x10\x04\x01\x02" + bytes(70_000)), max_size=4)
    headers = st.builds(
        Upload, kind=NUMBERS, exchange=NUMBERS, key_id=keys, state_blocks=NUMBERS, carry_blocks=NUMBERS
    )
    headers |= st.just(Upload(kind=1, key_id=charter.key_id))
    joins = st.builds(
        JoinRequest, run=st.just(charter.run) | st.text(), protocol=NUMBERS, tasks=NUMBERS, key_id=keys
    )
    frames = st.builds(UploadFrame, header=st.none() | headers, blocks=blocks)
    messages = (frames | joins).map(lambda message: message.SerializeToString()) | st.binary(max_size=64)

    with channel(federation, "cat") as raw, closing(dial(Site(federation / "cat"))) as link:
        link.join(charter.join_request("cat"))

        @settings(max_examples=300, derandomize=True, deadline=None, database=None)
        @given(st.sampled_from([*CALLS, "Push", "Push", "Push"]), st.lists(messages, max_size=3))
        def send(call, sent):
            try:
                list(raw.stream_stream(f"/{SERVICE}/{call}")(iter(sent), timeout=30))
            except grpc.RpcError as error:
                assert error.code().name in ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "ABORTED")
            else:
                assert call not in ("Join", "Push", "Leave")

        send()
        link.join(charter.join_request("cat"))  # A join that is refused ends the one before.
        with pytest.raises(FederationError, match="larger than max"):
            link.push(Upload(kind=1, key_id=charter.key_id), [bytes(5 << 20)])
        with pytest.raises(UploadError, match="too long"):
            link.push(Upload(kind=1, key_id=charter.key_id), [bytes(1 << 20)])
    assert federation.standings()["cat"]["state"] == "working"


def test_calls_that_send_nothing_hold_no_more_than_their_share(federation):
    silence = threading.Event()
    with ExitStack() as stack:
        stack.callback(silence.set)
        for name, open_calls in (("dan", 0), ("cat", CALLS_PER_CLIENT)):
            join = stack.enter_context(channel(federation, name)).stream_unary(f"/{SERVICE}/Join")
            calls = [join.future(iter(silence.wait, True)) for _ in range(40)]
            until(lambda calls=calls, held=open_calls: sum(not call.done() for call in calls) == held)
        assert federation.standings()["ann"]["state"] == "uploaded"


def test_connections_past_the_limit_are_closed_at_once(federation):
    with ExitStack() as stack:
        limit = 2 * 16 + SPARE_CONNECTIONS
        for _ in range(limit + 8):
            last = stack.enter_context(socket.create_connection((HOST, federation.port), 10))
        with suppress(ConnectionResetError):
            assert last.recv(1) == b""


def test_the_standard_health_check_follows_the_server(federation):
    config = federation / "hub/federation.toml"
    text = config.read_text()
    with channel(federation, "hub") as operator:
        check = health_pb2_grpc.HealthStub(operator).Check
        answers = health_pb2.HealthCheckResponse
        for content, expected in ((text + "[half written", answers.NOT_SERVING), (text, answers.SERVING)):
            config.write_text(content)
            until(
                lambda expected=expected: (
                    check(health_pb2.HealthCheckRequest(), timeout=30).status == expected
                )
            )
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(health_pb2.HealthCheckRequest(service="other"), timeout=30)
