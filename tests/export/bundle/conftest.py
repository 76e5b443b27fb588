"""Models that between them use every kernel of a bundle. Each is trained and compiled once."""

import functools
import importlib.util
import json
import shutil
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

import leanrec
from leanrec.dataset.events.synthetic import shop_log

ODD_NAME = 'a"b\\c */ ${x} `y` </script>\n__proto__ é'
RARE = ("wait", "plan", "band")
WORDS = ["red", "café", "नमस्ते", "two words", "a" * 40, "true", "007", "1.50", "-5", "日本"]


def generated_log(rows=1500):
    """Every kind of column, each of which bears on the labels."""
    random = np.random.default_rng(0)
    word, user, item, size, flag, hour = (
        random.integers(count, size=rows) for count in (len(WORDS), 150, 40, 4, 2, 24 * 30)
    )
    price = random.lognormal(1, 1, rows)
    raw = (
        sum(np.sin(3.0 * part) for part in (word, user, item, size, flag, hour, np.log(price))) / 2
    )
    seconds = 1_700_000_000 + 3600 * hour
    moments = seconds.astype("M8[s]").tolist()
    columns = {
        "click": random.random(rows) < 1 / (1 + np.exp(-2 * raw)),
        "kind": np.array(["low", "middle", "high"])[np.digitize(raw, [-0.5, 0.5])],
        "amount": 5 * raw + random.normal(size=rows),
        "visits": random.poisson(np.exp(raw / 2)),
        ODD_NAME: [WORDS[at] for at in word],
        "user": [f"u{at}" for at in user],
        "item": np.where(item < 35, item * 30 - 90, 2**60 + item),
        "size": np.array([0.5, 2.5, 7, 1.125])[size],
        "flag": flag == 1,
        "price": pa.array(price, mask=random.random(rows) < 0.05),
        "weight": [f"{one:.2f}".replace(".", ",") for one in price * 7],
        "seen_at": [str(moment) for moment in moments],
        "day": [int(f"{moment:%Y%m%d}") for moment in moments],
        "stamp": seconds * 1000,
        "wait": pa.array(np.rint(price * 20_000_000).astype(int), pa.duration("ms")),
        "plan": [("0:01:30", "1 day, 0:00:00")[at] for at in flag],
        "band": [f"({at}, {at + 1.5}]" for at in size],
        "tags": ["|".join(random.choice(WORDS, count)) for count in random.integers(4, size=rows)],
        "history": [(random.integers(9, size=count) * 30).tolist() for count in item % 5],
    }
    return pa.table(columns)


def _labelled(label, columns=(), **options):
    log = generated_log()
    features = columns or [name for name in log.column_names[4:] if name not in RARE]
    roles = {"categorical": ("size", "item", "plan"), "list": ("tags",), "numeric": ("weight",)}
    options |= {role: [name for name in names if name in features] for role, names in roles.items()}
    shape = {"model": "deepfm", "dim": 8, "hidden": "20,6", "l2": 1e-4, "lr": 0.02, "counter": ()}
    rows = log.select([*label.split(","), *features])
    return leanrec.train(rows, label, **shape | {"epochs": 3, "quiet": True} | options)


def _everything():
    users = {
        "user": [f"u{at}" for at in range(140)],
        "city": [WORDS[at % 7] for at in range(140)],
        "age": [18.5 + at % 50 for at in range(140)],
        "likes": [WORDS[: at % 4] for at in range(140)],
    }
    return _labelled(
        "click,kind,visits",
        objective="visits=poisson",
        history="history:item",
        cross="item:price",
        counter="user:flag",
        join=pa.table(users),
        fold=(),
        budget="24KB",
    )


def _retriever(numbered=False, **options):
    events = shop_log(200, 12)
    names = sorted(set(events["item"].to_pylist()))
    aisles = [name.split("-")[0] for name in names]
    if numbered:
        numbers = {name: 7 * at + 2**60 * (at % 9 == 0) for at, name in enumerate(names)}
        events = events.set_column(
            1, "item", [[numbers[one] for one in events["item"].to_pylist()]]
        )
        names = list(numbers.values())
    items = pa.table({"item": names, "aisle": aisles})
    options |= {"model": "retriever", "epochs": 2, "quiet": True}
    return leanrec.train(events, user="user", item="item", items=items, **options)


def _released():
    with zipfile.ZipFile(Path(__file__).parents[2] / "released" / "0.2.2.zip") as archive:
        return leanrec.Model(archive.read("counters.model"))


FEW = ("user", "item", "price", "history")
MODELS = {
    "everything": _everything,
    "released": _released,
    "lr": lambda: _labelled("click", FEW, model="lr", dim=None, hidden=None, embedding="table"),
    "pep": lambda: _labelled(
        "amount", FEW, model="fm", dim=20, hidden=None, embedding="pep", budget="5KB"
    ),
    "local": lambda: _labelled(
        "kind", FEW + RARE, model="wide-deep", dim=None, embedding="local:bits=16"
    ),
    "residual": lambda: _labelled(
        "visits",
        FEW,
        objective="tweedie",
        model="pnn",
        embedding="residual:bits=8",
        group="user",
        history="history:item",
    ),
    "dhe": lambda: _labelled(
        "click",
        FEW,
        embedding="dhe:width=20,hashes=33,depth=2,code=gaussian,frequent=30,imitate=20",
    ),
    "sequences": lambda: _retriever(time="step", dim=17, hidden="20", budget="30KB"),
    "sets": lambda: _retriever(
        True, dim=8, no_users=True, embedding="dhe:width=16,hashes=32,depth=1,imitate=0"
    ),
}


def _tagged(value):
    """JSON has no BigInt, NaN or infinity."""
    if isinstance(value, dict):
        return {name: _tagged(own) for name, own in value.items()}
    if isinstance(value, list):
        return list(map(_tagged, value))
    if type(value) is int and abs(value) >= 2**53:
        return {"$bigint": str(value)}
    if type(value) is float and not np.isfinite(value):
        return {"$number": json.dumps(value)}
    return value


def _program(name):
    return shutil.which(name) or pytest.skip(f"this needs {name}, which .ci/run installs")


@pytest.fixture(scope="session")
def program():
    """The path of a program of the system's."""
    return _program


class InNode:
    """A WebAssembly bundle, with the functions of `model.py`."""

    def __init__(self, folder):
        line = [_program("node"), Path(__file__).with_name("calls.mjs"), folder / "model.mjs"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(line, **pipes, encoding="utf-8")

    def call(self, name, *arguments):
        print(json.dumps([name, *_tagged(list(arguments))]), file=self.process.stdin, flush=True)
        answer = json.loads(
            self.process.stdout.readline(),
            object_hook=lambda one: int(one["$bigint"]) if "$bigint" in one else one,
        )
        assert "crash" not in answer, answer
        if "error" in answer:
            raise ValueError(answer["error"])
        return answer["result"]

    def predict(self, rows):
        return self.call("predict", rows)

    def recommend(self, **request):
        return self.call("recommend", request)

    def similar(self, item, **choice):
        return self.call("similar", item, choice)

    @property
    def outputs(self):
        return self.call("outputs")


def _in_python(folder):
    spec = importlib.util.spec_from_file_location("model", folder / "model.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def bundles(tmp_path_factory):
    """By a model's name: the `model`, its bundle's `folder` for a target, and that `opened`."""
    started = []

    @functools.cache
    def model(name):
        return MODELS[name]()

    @functools.cache
    def folder(name, target):
        path = tmp_path_factory.mktemp(name) / target
        model(name).export(bundle=path, target=target)
        return path

    @functools.cache
    def opened(name, target):
        if target == "native":
            return _in_python(folder(name, target))
        started.append(InNode(folder(name, target)))
        return started[-1]

    rows = [row | {"wait": str(row["wait"])} for row in generated_log().slice(0, 300).to_pylist()]
    yield SimpleNamespace(model=model, folder=folder, opened=opened, rows=rows, words=WORDS)
    for one in started:
        one.process.communicate()
