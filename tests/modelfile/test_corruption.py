"""Damaged model files, and files whose checksum was made to match their damage."""

from contextlib import suppress

import numpy as np
import pytest

import leanrec
from leanrec.storage import container, section

ODD = (
    0,
    1,
    -1,
    2,
    3,
    63,
    64,
    65,
    255,
    2**31,
    2**40,
    2**63,
    -(2**63),
    2**70,
    0.5,
    1e308,
    None,
    "",
    "x",
    [],
    {},
)


@pytest.fixture(scope="module")
def files(quick, log):
    options = {"epochs": 1, "budget": "7KB", "dim": 3, "hidden": "4"}
    items = {"item": range(60), "kind": [1, 2, 3] * 20}
    compact = {"user": "darts", "item": "pq", "price": "tt"}
    models = [
        quick(log[:1500], **options, counter="user:item", cross="item:price"),
        quick(log[:500], **options, columns={"user": "pep", "item": "qr", "price": "hashemb"}),
        quick(log[:500], **options, embedding="robe", columns=compact),
        quick(log[:500], **options, embedding="dhe:imitate=0,frequent=20,width=4,depth=1"),
        quick(log[:500], None, **options, user="user", item="item", items=items, model="din"),
        quick(log[:500], None, **options, user="user", item="item", items=items, model="auto"),
    ]
    return [model._data for model in models]


def places(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(value, dict | list):
            yield from places(value)


def changed(value, random):
    if not isinstance(value, np.ndarray) or not value.size or random.random() < 0.1:
        if isinstance(value, list) and value and random.random() < 0.5:
            return value[:-1] if random.random() < 0.5 else value + value[-1:]
        if isinstance(value, int) and random.random() < 0.5:
            return value + int(random.choice([-1, 1]))
        return ODD[random.integers(len(ODD))]
    if random.random() < 0.3:
        return value[:-1] if random.random() < 0.5 else np.concatenate([value, value])
    raw = value.reshape(-1).view(np.uint8)
    raw[random.integers(len(raw), size=2)] = random.integers(256, size=2)
    return value


def use(data, rows):
    """Everything that reads the file's tables. Gives the scores."""
    model = leanrec.Model(data)
    scores = np.r_[model.predict(rows), model.predict(rows, sep=",")]
    if not model.inspect()["label"]:
        model.recommend("u1")
    return scores


def test_a_damaged_file_is_refused_or_scores_as_before(files, fresh, corruptions):
    random, rows = np.random.default_rng(0), fresh[:20].to_pylist()
    for turn in range(corruptions):
        data = bytearray(whole := files[turn % len(files)])
        at = random.integers(len(data) if turn % 3 else 400)
        data[at : at + random.choice([1, 1, 8, len(data)])] = random.bytes(
            random.choice([0, 1, 1, 8])
        )
        try:
            scores = use(bytes(data), rows)
        except leanrec.ModelFileError:
            continue
        assert np.array_equal(scores, use(whole, rows))


def test_inconsistent_parts_under_a_valid_checksum_never_reach_a_kernel(files, fresh, corruptions):
    random, rows, refused = np.random.default_rng(0), fresh[:20].to_pylist(), 0
    for turn in range(corruptions):
        sections = dict(container.unwrap(files[turn % len(files)], "file"))
        name = random.choice(sorted(sections))
        trees = section.decode_all(sections[name])
        every = [place for tree in trees for place in places(tree)]
        node, key = every[random.integers(len(every))]
        node[key] = changed(node[key], random)
        sections[name] = b"".join(map(section.encode, trees))
        try:
            scores = use(container.wrap(sections), rows)
        except leanrec.LeanRecError:
            refused += 1
            continue
        except Exception as error:
            raise AssertionError(f"turn {turn}: {name} {key} = {node[key]!r}") from error
        assert np.all((scores >= 0) & (scores <= 1)), (turn, name, key)
    assert refused > corruptions / 2


@pytest.mark.parametrize("value", [2**40, 2**70, -1, [], "x"])
def test_no_setting_of_a_layer_can_hang_a_load_or_crash_it(files, fresh, value):
    for data in files[1:4]:
        sections = dict(container.unwrap(data, "file"))
        trees = section.decode_all(sections["embedding"])
        for settings in (tree["layer"][1] for tree in trees):
            for name, before in settings.items():
                settings[name] = value
                sections["embedding"] = b"".join(map(section.encode, trees))
                settings[name] = before
                with suppress(leanrec.ModelFileError):
                    assert np.isfinite(use(container.wrap(sections), fresh[:2].to_pylist())).all()
