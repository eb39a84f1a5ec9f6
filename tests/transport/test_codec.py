import pytest
import torch

from secure_fcil.errors import UploadError
from secure_fcil.transport.codec import from_blocks, to_blocks
from secure_fcil.transport.framing import FRAME_BYTES
from tests.support import assert_same

BIG = torch.arange(600_000.0).view(1000, 600)
TENSORS = {
    "big": BIG,
    "view": BIG.T[::7],
    "column": BIG[:1, 5],
    "scalar": torch.tensor(0.1, dtype=torch.float64),
    "empty": torch.zeros(0, 5),
    "mask": torch.tensor([True, False, True]),
    "half": torch.ones(3, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("tensors", [TENSORS, {}])
def test_tensors_come_back_the_same_from_small_blocks(tensors):
    blocks = to_blocks(tensors)
    assert 0 < max(map(len, blocks)) <= FRAME_BYTES
    assert_same(back := from_blocks(iter(blocks)), tensors)
    assert all(back[name].dtype == tensors[name].dtype for name in tensors)


@pytest.mark.parametrize(
    "damage",
    [
        lambda blocks: [],
        lambda blocks: blocks[:-1],
        lambda blocks: [*blocks, b"more"],
        lambda blocks: [*blocks[:-1], blocks[-1][:-4]],
        lambda blocks: [b"not json", *blocks[1:]],
        lambda blocks: [b'[["a", "object", [1]]]'],
        lambda blocks: [b'[["a", "float32", [-1]]]'],
        lambda blocks: [b'[["a", "float32", [1000000000000]]]'],
    ],
)
def test_damaged_blocks_are_refused(damage):
    with pytest.raises(UploadError, match="damaged"):
        from_blocks(damage(to_blocks(TENSORS)))
