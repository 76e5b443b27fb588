"""A file says all that its scores depend on, and a reader passes over none of it."""

import numpy as np
import pytest

import leanrec
from leanrec.features.schema import Column
from leanrec.storage import container, section


def test_a_section_that_the_reader_does_not_know_is_refused(model):
    sections = dict(container.unwrap(model._data, "file"))
    with pytest.raises(leanrec.ModelFileError, match="part called 'offsets'"):
        leanrec.Model(container.wrap(sections | {"offsets": section.encode({"by": 1})}))


@pytest.mark.parametrize("name", ["about", "dense", "embedding"])
def test_so_is_an_unknown_part_of_a_known_section(model, name):
    sections = dict(container.unwrap(model._data, "file"))
    sections[name] = section.encode(section.decode(sections[name]) | {"offset": 1})
    with pytest.raises(leanrec.ModelFileError, match="part called 'offset'"):
        leanrec.Model(container.wrap(sections))


def test_no_value_is_left_to_a_default(model):
    about = section.decode(container.unwrap(model._data, "file")["about"])
    wanted = {name for name, field in Column.model_fields.items() if field.default is not None}
    assert all(wanted <= column.keys() for column in about["schema"]["columns"])
    assert about["schema"]["labels"][0].items() >= {"positive": "1", "negative": "0"}.items()


def test_the_dense_weights_can_be_read_from_the_file_alone(quick, log):
    model = quick(log.select(["label", "user", "item"])[:2000], model="mlp", embedding="table")
    dense = section.decode(container.unwrap(model._data, "file")["dense"])
    parts = np.split(dense["floats"], np.cumsum(list(map(np.prod, dense["shapes"])))[:-1])
    weights = [part.reshape(shape) for part, shape in zip(parts, dense["shapes"], strict=True)]
    (first, first_bias), (last, last_bias) = dense["sum"]["layers"]
    inputs = np.r_[model.embeddings("user", ["u3"])[0], model.embeddings("item", [7])[0]]
    hidden = np.maximum(weights[first] @ inputs + weights[first_bias], 0)
    raw = weights[0] + weights[1] * (weights[last] @ hidden + weights[last_bias])
    wanted = pytest.approx(1 / (1 + np.exp(-raw)), abs=1e-6)
    assert model.predict([{"user": "u3", "item": 7}]) == wanted


def test_a_backbone_whose_settings_have_changed_is_refused(quick, log):
    model = quick(log[:500], model="autoint", epochs=1)
    sections = dict(container.unwrap(model._data, "file"))
    dense = section.decode(sections["dense"])
    assert dense["settings"] == {"heads": [2]}
    sections["dense"] = section.encode(dense | {"settings": {"heads": [4]}})
    with pytest.raises(leanrec.ModelFileError):
        leanrec.Model(container.wrap(sections))
