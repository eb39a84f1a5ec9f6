import numpy as np
import pytest

from secure_fcil.data.classes import class_list, held_out, look_alikes
from secure_fcil.data.parts import Part


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["10", "-1", "9"], ("-1", "9", "10")),
        (["10.0", "2.0", "1.5"], ("1.5", "2.0", "10.0")),
        (["10", "9", "x"], ("10", "9", "x")),
        (["dog ", "a", "A", " dog"], ("A", "a", "dog")),
    ],
)
def test_the_order_of_classes_does_not_depend_on_the_records(names, classes):
    for order in (names, names[::-1]):
        assert class_list(Part("data", np.zeros((len(order), 1)), order), None) == classes


@pytest.mark.parametrize(
    "pair", [("Pneumonia", "pneumonia"), ("a b", "a  b"), ("flu", "\uff46lu"), ("1", "1.0"), ("12", "12,00")]
)
def test_look_alikes(pair):
    assert look_alikes([pair[0], "other", pair[1]]) == pair


def test_names_that_differ_are_not_look_alikes():
    assert look_alikes(["a", "A", "1", "10", "01", "1.05", "J18", "J18.0"]) is None


@pytest.mark.parametrize(("share", "counts"), [(0.01, [0, 1, 1]), (0.3, [0, 1, 3]), (0.99, [0, 1, 9])])
def test_holding_out_leaves_each_class_a_training_record(share, counts):
    labels = np.repeat([0, 1, 2], [1, 2, 10])
    assert np.bincount(labels[held_out(labels, share, seed=0)]).tolist() == counts
