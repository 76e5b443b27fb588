"""A retriever's bundle gives the lists of `recommend` and `similar`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.xdist_group("bundles")

RETRIEVERS = ["sequences", "sets"]
TARGETS = ["wasm", "native"]


def assert_same_list(found, wanted, everything):
    """Items whose scores are within 1e-5 may change places."""
    scores = {row["item"]: row["score"] for row in everything}
    assert [row["rank"] for row in found] == [row["rank"] for row in wanted]
    assert len({row["item"] for row in found}) == len(found)
    for own, other in zip(found, wanted, strict=True):
        assert own["score"] == pytest.approx(other["score"], abs=1e-5)
        assert own["score"] == pytest.approx(scores[own["item"]], abs=1e-5)


@pytest.mark.parametrize("name", RETRIEVERS)
@settings(max_examples=40)
@given(data=st.data())
def test_any_request_gets_the_same_list(bundles, name, data):
    model = bundles.model(name)
    listed = st.sampled_from(model.item_ids)
    items = st.lists(listed | listed.map(" {} ".format) | st.just("unlisted"), max_size=40)
    choices = {"candidates": items, "exclude": items}
    choice = data.draw(st.fixed_dictionaries({}, optional=choices))
    k = data.draw(st.sampled_from([1, 10, 5000]))
    history = data.draw(items)
    history += history[:2]
    user = data.draw(st.sampled_from([None, "u3", "u77", "a stranger"]))
    item = data.draw(listed)
    lists = [model.recommend(user, size, history=history, **choice) for size in (k, 5000)]
    alike = [model.similar(item, size, candidates=choice.get("candidates")) for size in (k, 5000)]
    for target in TARGETS:
        bundle = bundles.opened(name, target)
        assert_same_list(bundle.recommend(user=user, history=history, k=k, **choice), *lists)
        assert_same_list(bundle.similar(item, k=k, candidates=choice.get("candidates")), *alike)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", RETRIEVERS)
def test_rows_get_the_scores_of_predict(bundles, name, target):
    model = bundles.model(name)
    items = [*model.item_ids[::7], "unlisted", None]
    rows = [
        {"user": f"u{at}", "item": item, "history": items[at % 5 : at % 31]}
        for at, item in enumerate(items)
    ]
    found = bundles.opened(name, target).predict(rows)
    assert found == pytest.approx(model.predict(rows), abs=1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_a_known_user_needs_no_history(bundles, target):
    model = bundles.model("sequences")
    bundle = bundles.opened("sequences", target)
    assert model.recommend("u3")[0]["item"] != model.recommend("a stranger")[0]["item"]
    for user in ("u3", "a stranger"):
        lists = [model.recommend(user, k) for k in (10, 5000)]
        assert_same_list(bundle.recommend(user=user), *lists)
    rows = [{"user": "u3", "item": "hats-1"}]
    assert bundle.predict(rows) == pytest.approx(model.predict(rows), abs=1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_a_request_that_cannot_be_met_says_why(bundles, target):
    bundle = bundles.opened("sets", target)
    for call, message in (
        (lambda: bundle.recommend(user="u3"), "Give a history"),
        (lambda: bundle.recommend(history=[7], k=0), "at least 1"),
        (lambda: bundle.recommend(history=[7] * 10_001), "over 10000 items"),
        (lambda: bundle.recommend(history=["1,001"]), "Column .item."),
        (lambda: bundle.similar("unlisted"), "no item of the model"),
        (lambda: bundle.predict([{"user": "u3", "item": 7}]), "no column .history."),
        (lambda: bundles.opened("lr", target).recommend(history=[7]), "only predicts"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert len(bundle.recommend(history=[7] * 10_000, exclude=list(range(20_000)), k=3)) == 3
