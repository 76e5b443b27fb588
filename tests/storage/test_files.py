import pickle

import numpy as np
import pytest
import safetensors.numpy

import leanrec
from leanrec.storage import container, section
from leanrec.storage.atomic import replacing


@pytest.fixture
def data(model, tmp_path):
    model.save(tmp_path / "model")
    return (tmp_path / "model").read_bytes()


def test_the_file_is_safetensors_and_alone_gives_the_same_scores(model, fresh, data, tmp_path):
    assert set(safetensors.numpy.load(data)) == {"model"}
    assert len(data) == model.nbytes
    for copy in (leanrec.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(copy.predict(fresh), model.predict(fresh))


def test_the_container_is_what_the_safetensors_library_writes(data):
    version = {"leanrec_format_version": str(container.VERSION)}
    assert safetensors.numpy.save(safetensors.numpy.load(data), version) == data


def test_a_block_too_long_for_32_bits_has_a_long_length(monkeypatch):
    tree = {"short": np.ones(3, "f4"), "long": np.arange(100, dtype="f4"), "last": np.ones(2, "f2")}
    plain = section.encode(tree)
    monkeypatch.setattr(section, "_LONG", 400)
    encoded = section.encode(tree)
    assert len(encoded) == len(plain) + 8 == section.size(tree)
    np.testing.assert_equal(section.decode(memoryview(encoded)), tree)


def test_every_changed_bit_and_every_cut_is_refused(data):
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for damaged in (flipped, data[:at]):
            with pytest.raises(leanrec.ModelFileError, match=r"damaged|newer"):
                leanrec.Model(damaged)


def test_a_newer_format_says_to_upgrade(data, monkeypatch):
    sections = {name: bytes(part) for name, part in container.unwrap(data, "").items()}
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", container.VERSION + 1)
        newer = container.wrap(sections)
    with pytest.raises(leanrec.ModelFileError, match=r"newer leanrec.*Upgrade"):
        leanrec.Model(newer)


def leaves(node):
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield from leaves(value) if isinstance(value, dict | list) else [(node, key)]


def test_parts_that_disagree_under_a_valid_checksum_are_refused_or_harmless(data, fresh):
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        trees = {k: section.decode(v) for k, v in container.unwrap(data, "").items()}
        places = list(leaves([trees["embedding"], trees["dense"], trees["about"]["recipe"]]))
        node, key = places[random.integers(len(places))]
        if isinstance(node[key], np.ndarray):
            node[key] = node[key][:-1] if random.random() < 0.5 else node[key] + 9
        else:
            node[key] = [-1, 0, 3, 70, 2**40, 2**70, "x", None][random.integers(8)]
        try:
            loaded = leanrec.Model(container.wrap({k: section.encode(v) for k, v in trees.items()}))
        except leanrec.ModelFileError:
            refused += 1
        else:
            assert np.isfinite(loaded.predict(fresh[:50])).all()
    assert refused > 150


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("file", b"old")]


def test_replacing_keeps_a_link_and_the_permissions(tmp_path):
    (target := tmp_path / "file").write_bytes(b"old")
    target.chmod(0o600)
    (link := tmp_path / "link").symlink_to(target)
    with replacing(link) as stream:
        stream.write(b"new")
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (
        True,
        b"new",
        0o600,
    )
