"""The real server, on loopback."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

pytestmark = pytest.mark.xdist_group("server")
TOKEN = "a secret"
ROW = {"user": "u1", "item": 3, "price": 1.5, "history": [1, 2]}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


@pytest.fixture(scope="module")
def running(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model.save(path := folder / "model")
    line = [sys.executable, "-m", "leanrec", "serve", path, "--port=0", f"--token={TOKEN}"]
    with (notes := folder / "notes").open("w") as stream:
        process = subprocess.Popen([*line, "--max-rows=700", "--max-body=200KB"], stderr=stream)
    try:
        url = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", notes.read_text()))[0]
        with httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=60
        ) as client:
            yield SimpleNamespace(client=client, path=path, url=url, notes=notes)
    finally:
        process.terminate()
        process.wait()


def replace(server, model):
    loads = server.client.get("/health").json()["loads"]
    model.save(server.path)
    wait_for(lambda: server.client.get("/health").json()["loads"] > loads)


@pytest.fixture
def server(running, model):
    if running.path.read_bytes() != model._data:
        replace(running, model)
    return running


def scores(server, rows):
    answer = server.client.post("/predict", json={"rows": rows})
    assert answer.status_code == 200, answer.text
    return answer.json()["scores"]


def test_scores_equal_predicts_and_unseen_ids_are_counted(server, model, fresh):
    for count in (0, 1, 700):
        assert scores(server, fresh[:count].to_pylist()) == model.predict(fresh[:count]).tolist()
    scores(server, [ROW | {"user": "new"}] * 299)
    text = server.client.get("/metrics").text
    assert 'leanrec_unseen_share{column="user"} 0.299' in text
    assert 'leanrec_request_latency_seconds_count{route="predict"} 4' in text


def test_numbers_and_strings_give_the_keys_that_a_file_gives(server, quick, tmp_path):
    ids = [2**53, 2**53 + 1, 2**63 - 1, 2**64 + 1, 2**64 + 2, 10**30]
    lines = [f"{int(row % 7 < row % 6)},{ids[row % 6]}" for row in range(600)]
    (path := tmp_path / "a.csv").write_text("\n".join(["label,id", *lines]))
    replace(server, model := quick(path, model="lr", embedding="table"))
    wanted = model.predict(path)[:6].tolist()
    assert len(set(wanted)) == 6
    assert scores(server, [{"id": one} for one in ids]) == wanted
    assert scores(server, [{"ID": str(one)} for one in ids]) == wanted


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"{", 422, "body"),
        (b'{"row": []}', 422, "rows"),
        (b'{"rows": [{}, 7]}', 422, "rows.1"),
        (b'{"rows": [{}]}', 422, "'user'"),
        ({"user": "u1"}, 422, "'item'"),
        (ROW | {"price": "cheap"}, 422, "'price'"),
        (ROW | {"item": 1e19}, 422, "'item'"),
        (ROW | {"user": {"a": 1}}, 422, "'user'"),
        (ROW | {"user": [1]}, 422, "'user'"),
        (ROW | {"history": [[1]]}, 422, "'history'"),
        (json.dumps({"rows": [ROW] * 701}).encode(), 413, "rows"),
        (b" " * 200_001, 413, "body"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_names_its_field(server, body, status, named):
    content = body if isinstance(body, bytes) else json.dumps({"rows": [body]})
    answer = server.client.post("/predict", content=content)
    assert (answer.status_code, named in answer.json()["detail"]) == (status, True), answer.text


def test_only_health_answers_without_the_token(server):
    wrong = {"Authorization": "Bearer guess"}
    assert server.client.post("/predict", json={"rows": []}, headers=wrong).status_code == 401
    assert server.client.get("/metrics", headers=wrong).status_code == 401
    assert server.client.get("/health", headers=wrong).json()["status"] == "ok"


def test_another_address_needs_a_token_before_anything_listens(cli, model):
    model.save("m")
    assert (result := cli("serve m --host 0.0.0.0")).code == 2 and "--no-token" in result.err


def test_a_new_model_drops_no_request_and_a_damaged_one_is_passed_over(server, model, quick, log):
    other, seen, going = quick(log[:900], epochs=1), set(), True

    def ask():
        while going:
            seen.update(scores(server, [ROW]))

    with ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(ask) for _ in range(3)]
        try:
            wait_for(lambda: seen)
            replace(server, other)
            server.path.write_bytes(model._data[:-9])
            wait_for(lambda: "still serving" in server.notes.read_text())
            assert scores(server, [ROW]) == other.predict([ROW]).tolist()
        finally:
            going = False
        [task.result() for task in asking]
    assert seen == {*model.predict([ROW]), *other.predict([ROW])}


def test_recommendations_and_a_generated_barrage(server, quick, log, tmp_path):
    assert "--user" in server.client.post("/recommend", json={"user": "u1"}).json()["detail"]
    replace(server, shop := quick(log[:900], None, user="user", item="item", model="auto"))
    session = server.client.post("/recommend", json={"history": [3, 4], "k": 2}).json()["items"]
    assert [{"user": None} | one for one in session] == shop.recommend(history=[3, 4], k=2)
    assert server.client.post("/similar", json={"item": 3}).json()["items"] == shop.similar(3)
    assert server.client.post("/similar", json={"item": "none"}).status_code == 422
    (tmp_path / "private.csv").write_text("not,events\n1,2\n")
    named = {"user": "u1", "exclude": [str(tmp_path / "private.csv")]}
    assert server.client.post("/recommend", json=named).status_code == 200  # an item, and no file
    items = server.client.post("/recommend", json={"user": "u1", "k": 3, "exclude": [5]}).json()[
        "items"
    ]
    assert [one["item"] for one in items] == [
        one["item"] for one in shop.recommend("u1", 3, exclude=[5])
    ]
    line = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    line += [
        "--checks=not_a_server_error",
        "--max-examples=40",
        "--seed=1",
        f"--header=Authorization: Bearer {TOKEN}",
    ]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
