import numpy as np
import pytest
from pytest import approx

from secure_fcil.reporting.metrics import (
    Score,
    continual_utility,
    own_accuracy,
    score,
    split_forgetting,
    summarise,
)

LOGITS = np.array([[1, 0, 2, 9, 9], [0, 1, 0, 0, 9], [0, 5, 1, 2, 9], [0, 0, 0, 1, 9], [0, 0, 0, 0, 9.0]])
LABELS = np.arange(5)
TASKS = [[0, 1], [2, 3], [4]]


def lists(counts):
    return counts.correct.tolist(), counts.correct_task_aware.tolist(), counts.total.tolist()


def scores(total, *steps):
    return [Score(np.array(correct), np.array(total), np.array(total)) for correct in steps]


def test_unseen_classes_are_neither_counted_nor_predicted():
    assert lists(score(LOGITS, LABELS, TASKS, 0)) == ([1, 1, 0, 0, 0],) * 3
    assert lists(score(LOGITS, LABELS, TASKS, 1)) == ([0, 1, 0, 1, 0], [1, 1, 0, 1, 0], [1, 1, 1, 1, 0])


def test_task_aware_uses_the_first_task_of_a_class():
    logits = np.array([[0, 1, 2], [2, 1, 0], [3, 1, 2]])
    assert lists(score(logits, np.array([1, 1, 2]), [[1, 0], [1, 2]], 1)) == ([0, 0, 0], [0, 1, 1], [0, 2, 1])


def test_batches_add_up_even_when_empty():
    first, empty, last = (score(LOGITS[a:b], LABELS[a:b], TASKS, 2) for a, b in [(0, 2), (2, 2), (2, 5)])
    assert lists(first + empty + last) == lists(score(LOGITS, LABELS, TASKS, 2))


def test_nan_logits_are_wrong():
    assert lists(score(np.full((1, 2), np.nan), np.array([0]), [[0, 1]], 0)) == ([0, 0], [0, 0], [1, 0])


def test_summary_of_unequal_tasks():
    steps = scores([10, 10, 20, 10], [8, 8, 0, 0], [9, 9, 10, 0], [4, 2, 12, 10])
    summary = summarise(steps, [[0, 1], [2], [3]])
    assert summary.accuracy_matrix == [[0.8], [0.9, 0.5], [0.3, 0.6, 1.0]]
    assert summary.accuracy_curve == [0.8, 0.7, 0.56]
    assert (summary.last_accuracy, summary.task_aware_accuracy) == (0.56, 1.0)
    assert summary.average_accuracy == approx(2.06 / 3)
    assert summary.forgetting == approx((0.6 - 0.1) / 2)
    assert (summary.stability_curve, summary.plasticity_curve) == ([None, 0.9, 0.45], [0.8, 0.5, 1.0])
    assert summary.continual_utility == approx(0.7125)
    assert continual_utility(summary.stability_curve, summary.plasticity_curve, 1) == approx(0.675)


def test_single_task():
    summary = summarise(scores([2, 2], [2, 1]), [[0, 1]])
    assert (summary.last_accuracy, summary.forgetting, summary.continual_utility) == (0.75, None, None)


def test_class_that_comes_back_counts_once_and_as_new():
    summary = summarise(scores([4, 4], [4, 0], [1, 4], [3, 2]), [[0], [1], [0]])
    assert summary.accuracy_matrix[-1] == [0.75, 0.5, 0.75]
    assert summary.last_accuracy == 0.625
    assert (summary.stability_curve[-1], summary.plasticity_curve[-1]) == (0.5, 0.75)


def test_task_without_test_records():
    summary = summarise(scores([0, 4, 4], [0, 0, 0], [0, 4, 0], [0, 1, 4]), [[0], [1], [2]])
    assert summary.accuracy_matrix == [[None], [None, 1.0], [None, 0.25, 1.0]]
    assert (summary.average_accuracy, summary.forgetting, summary.continual_utility) == (0.8125, 0.75, 0.625)


def test_no_test_records_at_all():
    summary = summarise(scores([0], [0]), [[0]])
    assert (summary.last_accuracy, summary.average_accuracy, summary.task_aware_accuracy) == (None,) * 3


def test_no_scores():
    with pytest.raises(ValueError, match="0 scores"):
        summarise([], TASKS)


def test_forgetting_is_split_by_whether_a_client_has_held_the_class():
    total = np.array([10, 10, 10])
    scores = [Score(np.array(correct), total, total) for correct in ([10, 8, 0], [9, 2, 10])]
    found = split_forgetting([scores, scores], [[0, 1], [2]], held=[[0, 2], [0, 1]])
    assert found == pytest.approx(((0.1 + 0.35) / 2, 0.6))
    assert own_accuracy(scores[1], np.array([3, 1, 0])) == pytest.approx(0.725)
