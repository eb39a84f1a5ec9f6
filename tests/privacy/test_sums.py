from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secure_fcil.errors import PrivacyError, UploadError
from secure_fcil.privacy import ckks
from secure_fcil.privacy.fixed_point import PIECE_VALUES, Layout, Sum
from secure_fcil.privacy.keys import FederationKey
from secure_fcil.privacy.seal import EncryptedSeal, PlainSeal
from secure_fcil.privacy.totals import EncryptedTotal, PlainTotal

KEY = FederationKey()


def layout_of(clients, **sums):
    return Layout(sums, ckks.digit_bits(clients))


def decoded(layout, total):
    return {name: layout.decode(total, name) for name in layout.sums}


def plain_total(layout, uploads):
    total = PlainTotal(layout)
    for values in uploads:
        total.add(total.check(PlainSeal().seal_sums(values, layout, 0)))
    return decoded(layout, total.finish())


def added(layout, clients, sealed):
    total = EncryptedTotal(layout, clients)
    for blocks in sealed:
        total.add(total.check(blocks))
    return total.finish()


def encrypted_total(layout, uploads):
    seal = EncryptedSeal(KEY, "run", len(uploads))
    blocks = added(layout, len(uploads), (seal.seal_sums(values, layout, 0) for values in uploads))
    return decoded(layout, seal.open_total(blocks, layout, 0, len(uploads)))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    clients=st.integers(1, 7),
    size=st.sampled_from([1, 8184, 8185, 8186, 20_000]),
    bits=st.sampled_from([8, 30, 38, 64]),
    bound=st.sampled_from([1e-3, 1.0, 300.0, 1e9]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_totals_are_identical_with_and_without_encryption_and_in_any_order(clients, size, bits, bound, dtype):
    layout = layout_of(clients, a=Sum((size,), bound, bits), b=Sum((2, 3), 5.0))
    rng = np.random.default_rng(size)
    uploads = [
        {
            "a": (rng.uniform(-0.99, 0.99, size) * bound).astype(dtype),
            "b": rng.normal(size=(2, 3)).clip(-5, 5),
        }
        for _ in range(clients)
    ]
    plain, encrypted = plain_total(layout, uploads), encrypted_total(layout, uploads[::-1])
    assert all(plain[name].tobytes() == encrypted[name].tobytes() for name in "ab")
    exact = sum(values["a"].astype(np.float64) for values in uploads)
    assert np.abs(plain["a"] - exact).max() <= clients * bound * max(2.0**-bits, 2.0**-50)


def test_a_sum_longer_than_a_piece_keeps_its_order():
    values = np.linspace(-1, 1, PIECE_VALUES + 5)
    layout = layout_of(2, a=Sum(values.shape, 1.0))
    np.testing.assert_allclose(encrypted_total(layout, [{"a": values}] * 2)["a"], 2 * values, atol=2e-9)


@pytest.mark.parametrize(
    ("clients", "pattern"), [*product([1, 10, 50], [[0], [1], [-1], [1, -1], [1, 1, -1, -1]]), (1000, [1])]
)
def test_the_largest_values_from_every_client_do_not_wrap_around(clients, pattern):
    values = np.resize(np.array(pattern, float), 8191)
    layout = layout_of(clients, a=Sum(values.shape, 1.0, bits=ckks.digit_bits(clients)))
    assert np.array_equal(encrypted_total(layout, [{"a": values}] * clients)["a"], clients * values)


def test_an_upload_takes_at_most_8_3_bytes_a_value_and_never_repeats():
    layout, values = layout_of(5, a=Sum((81_910,), 1.0)), {"a": np.zeros(81_910)}
    first, second = (list(EncryptedSeal(KEY, "run", 5).seal_sums(values, layout, 0)) for _ in range(2))
    assert sum(map(len, first)) / 81_910 <= 8.3
    assert len({*first, *second}) == 20


@pytest.mark.parametrize("seal", [PlainSeal(), EncryptedSeal(KEY, "run", 2)], ids=["plain", "encrypted"])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a": np.array([0, np.nan])}, "not finite"),
        ({"a": np.array([0, -np.inf])}, "not finite"),
        ({"a": np.array([0, 1.5])}, "out of its range"),
        ({"a": np.zeros(3)}, "shape"),
        ({"a": np.zeros(2), "loss": np.zeros(1)}, "declared"),
    ],
)
def test_bad_values_are_refused_before_a_byte_is_made(seal, values, message):
    with pytest.raises(UploadError, match=message):
        seal.seal_sums(values, layout_of(2, a=Sum((2,), 1.0)), 0)


class TestBadCiphertexts:
    layout = layout_of(2, a=Sum((10_000,), 1.0))
    seal = EncryptedSeal(KEY, "run", 2)

    def upload(self, seal=seal, exchange=0):
        return list(seal.seal_sums({"a": np.ones(10_000)}, self.layout, exchange))

    @pytest.mark.parametrize("length", [0, 3, 16, 100, 20_000, 65_600])
    def test_a_truncated_one_is_refused(self, length):
        first, second = self.upload()
        with pytest.raises(UploadError, match="truncated"):
            EncryptedTotal(self.layout, 2).check([first, second[:length]])

    def test_plaintext_is_refused(self):
        with pytest.raises(UploadError, match="no ciphertext"):
            EncryptedTotal(self.layout, 2).check(
                PlainSeal().seal_sums({"a": np.ones(10_000)}, self.layout, 0)
            )

    @pytest.mark.parametrize(("count", "message"), [(1, "cut off"), (3, "more than")])
    def test_the_wrong_number_is_refused(self, count, message):
        with pytest.raises(UploadError, match=message):
            EncryptedTotal(self.layout, 2).check((self.upload() * 2)[:count])

    def test_a_total_with_a_wrong_key_in_it_does_not_open(self):
        total = added(self.layout, 2, [self.upload(), self.upload(EncryptedSeal(FederationKey(), "run", 2))])
        with pytest.raises(UploadError, match=r"another key|check value"):
            self.seal.open_total(total, self.layout, 0, 2)

    @pytest.mark.parametrize("fault", ["missing", "stale", "swapped", "other run"])
    def test_a_total_of_other_uploads_does_not_open(self, fault):
        others = {
            "missing": [],
            "stale": [self.upload(exchange=1)],
            "swapped": [self.upload()[::-1]],
            "other run": [self.upload(EncryptedSeal(KEY, "other", 2))],
        }
        with pytest.raises(UploadError, match="check value"):
            self.seal.open_total(added(self.layout, 2, [self.upload(), *others[fault]]), self.layout, 0, 2)


def test_a_plain_total_refuses_integers_out_of_range():
    with pytest.raises(UploadError, match="range"):
        PlainTotal(layout_of(2, a=Sum((1,), 1.0))).check([np.array([2**30 + 1], "<i4").tobytes()])


def test_a_state_opens_only_for_its_key_run_exchange_and_part():
    seal = EncryptedSeal(KEY, "run", 2)
    sealed = seal.seal_state([b"weights", b"more"], 3, "state")
    assert seal.open_state(sealed, 3, "state") == [b"weights", b"more"]
    assert b"weights" not in b"".join(sealed)
    assert sealed != seal.seal_state([b"weights", b"more"], 3, "state")
    for opener, blocks, exchange, part in [
        (seal, sealed, 4, "state"),
        (seal, sealed, 3, "carry"),
        (seal, sealed[:-1], 3, "state"),
        (seal, [], 3, "state"),
        (EncryptedSeal(KEY, "other", 2), sealed, 3, "state"),
        (EncryptedSeal(FederationKey(), "run", 2), sealed, 3, "state"),
    ]:
        with pytest.raises(UploadError, match="does not open"):
            opener.open_state(blocks, exchange, part)


def test_a_key_is_private_on_disk_and_derives_unrelated_keys(tmp_path):
    KEY.save(path := tmp_path / "key")
    assert path.stat().st_mode & 0o777 == 0o600
    assert FederationKey.load(path) == KEY
    assert len({KEY.secret[:16], KEY.id, KEY.state_key[:16], KEY.ckks_secret[:16]}) == 4
    assert repr(KEY) == "FederationKey()"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(PrivacyError, match="not a federation key"):
        FederationKey.load(path)
