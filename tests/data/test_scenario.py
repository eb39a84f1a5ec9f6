import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from secure_fcil.config import SplitConfig, TasksConfig
from secure_fcil.data.scenario import build_curriculum, deal
from secure_fcil.errors import ConfigError

ANIMALS = ("cat", "dog", "fox", "owl")


def numbered(count):
    return [str(label) for label in range(count)]


def classes_held(labels, hands):
    return [[set(labels[positions].tolist()) for positions in hand] for hand in hands]


@pytest.mark.parametrize(
    ("tasks", "steps", "lifetimes"),
    [
        ({"count": 3}, ((0, 1), (2,), (3,)), ((0,), (1,), (2,))),
        ({"sizes": [1, 3]}, ((0,), (1, 2, 3)), ((0,), (1,))),
        ({"classes": [["owl", "cat"], ["cat"]]}, ((0, 3), (0,)), ((0,), (0, 1))),
        ({"count": 2, "order": [1, 2, 1]}, ((0, 1), (2, 3), (0, 1)), ((0, 2), (1,))),
        ({"count": 2, "order": [2, 2], "returning": "new"}, ((2, 3), (2, 3)), ((0,), (1,))),
    ],
)
def test_curriculum(tasks, steps, lifetimes):
    curriculum = build_curriculum(ANIMALS, TasksConfig(**tasks), SplitConfig(), 0)
    assert (curriculum.tasks, curriculum.lifetimes) == (steps, lifetimes)


def test_seen_gathers_the_steps_so_far():
    curriculum = build_curriculum(ANIMALS, TasksConfig(classes=[["owl"], ["dog"], ["cat"]]), SplitConfig(), 0)
    assert [curriculum.seen(step) for step in range(3)] == [(3,), (1, 3), (0, 1, 3)]


@st.composite
def scenarios(draw):
    classes = numbered(draw(st.integers(4, 12)))
    groups = st.lists(st.sampled_from(classes), min_size=1, unique=True)
    definition = draw(
        st.just({"count": 2}) | st.fixed_dictionaries({"classes": st.lists(groups, min_size=2, max_size=3)})
    )
    order = draw(st.none() | st.lists(st.integers(1, 2), min_size=1, max_size=4))
    tasks = TasksConfig(**definition, order=order, returning=draw(st.sampled_from(["same", "new"])))
    split = SplitConfig(
        clients=draw(st.integers(1, 5)),
        scheme=draw(st.sampled_from(["iid", "dirichlet", "quantity", "asynchronous"])),
        beta=draw(st.sampled_from([1e-4, 0.5])),
        alpha=draw(st.integers(1, 3)),
        gamma=draw(st.floats(0, 1)),
    )
    return classes, tasks, split, draw(st.integers(0, 2**63 - 1))


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(scenarios(), st.integers(0, 80))
def test_each_record_in_play_has_one_client_and_a_public_lifetime(scenario, count):
    try:
        curriculum = build_curriculum(*scenario)
    except ConfigError:
        assume(False)
    labels = np.random.default_rng(count).integers(len(scenario[0]), size=count)
    owners, lives = {}, {}
    for client, hand in enumerate(deal(labels, *scenario)):
        for step, (task, positions) in enumerate(zip(curriculum.tasks, hand, strict=True)):
            assert (np.diff(positions) > 0).all()
            assert set(labels[positions]) <= set(task)
            for position in positions:
                assert owners.setdefault(position, client) == client
                lives[position] = (*lives.get(position, ()), step)
    assert sorted(owners) == np.flatnonzero(np.isin(labels, curriculum.seen(len(curriculum.tasks)))).tolist()
    assert set(lives.values()) <= set(curriculum.lifetimes)


def test_iid_shares_are_equal_and_follow_the_seed():
    labels = np.repeat(range(4), 30)
    first, again, other = (
        np.array(deal(labels, ANIMALS, TasksConfig(count=4), SplitConfig(scheme="iid"), seed))
        for seed in (1, 1, 2)
    )
    assert first.shape == (3, 4, 10)
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("beta", [0.1, 10.0])
def test_dirichlet_shares_have_the_variance_that_beta_gives(beta):
    labels = np.repeat(range(300), 400)
    hands = deal(labels, numbered(300), TasksConfig(count=1), SplitConfig(clients=4, beta=beta), 0)
    shares = np.array([np.bincount(labels[hand[0]], minlength=300) / 400 for hand in hands])
    assert shares.var() == pytest.approx(0.25 * 0.75 / (4 * beta + 1), rel=0.15)


def test_quantity_gives_each_client_alpha_labels_in_equal_shares():
    labels = np.repeat(range(20), 60)
    hands = deal(
        labels, numbered(20), TasksConfig(count=2), SplitConfig(clients=4, scheme="quantity", alpha=3), 0
    )
    assert [[len(held) for held in hand] for hand in classes_held(labels, hands)] == [[3, 3]] * 4
    counts = np.array([np.bincount(labels[np.concatenate(hand)], minlength=20) for hand in hands])
    assert (counts == (counts > 0) * 60 // (counts > 0).sum(axis=0)).all()


def test_asynchronous_follows_the_protocol_of_fedprok():
    labels = np.repeat(range(100), 100)
    split = SplitConfig(clients=3, scheme="asynchronous", gamma=0.5, beta=100.0)
    held = classes_held(labels, deal(labels, numbered(100), TasksConfig(count=5), split, 0))
    assert [[len(task) for task in hand] for hand in held] == [[10] * 5] * 3
    holders = np.bincount([label for hand in held for task in hand for label in task])
    assert np.bincount(holders).tolist() == [0, 75, 0, 25]
    shared = set(np.flatnonzero(holders == 3))
    assert held[0][0] & shared != held[1][0] & shared


@pytest.mark.parametrize(("returning", "sizes"), [("same", [24, 24, 24]), ("new", [12, 24, 12])])
def test_a_returning_task_brings_the_same_or_new_records(returning, sizes):
    tasks = TasksConfig(count=2, order=[1, 2, 1], returning=returning)
    [hand] = deal(np.repeat(range(4), 12), ANIMALS, tasks, SplitConfig(clients=1), 0)
    assert [len(positions) for positions in hand] == sizes


@pytest.mark.parametrize(
    ("tasks", "split", "message"),
    [
        ({"count": 5}, {}, "only 4 classes"),
        ({"sizes": [2, 1]}, {}, "adds up to 3"),
        ({"classes": [["Cats"]]}, {}, "Did you mean 'cat'"),
        ({"classes": [["cat", "cat"]]}, {}, "twice"),
        ({"count": 2, "order": [1, 3]}, {}, "from 1 to 2"),
        ({"count": 1}, {"scheme": "quantity", "alpha": 1}, "no client.*between 2 and 4"),
        ({"count": 2}, {"scheme": "quantity", "alpha": 3}, "more than any task"),
        ({"sizes": [2, 2]}, {"scheme": "asynchronous"}, "Give tasks.count"),
        ({"count": 3}, {"scheme": "asynchronous"}, "a client has only 2"),
    ],
)
def test_bad_combinations_are_refused(tasks, split, message):
    with pytest.raises(ConfigError, match=message):
        build_curriculum(ANIMALS, TasksConfig(**tasks), SplitConfig(**split), 0)


def test_importing_the_data_layer_loads_no_reader_library():
    code = "import sys, secure_fcil.data.scenario, secure_fcil.data.sources; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"duckdb", "pyarrow", "PIL", "sklearn", "huggingface_hub"} & set(loaded.split())
