"""Which columns are times, and which moments their cells are."""

import numpy as np

FAST = {"model": "lr", "dim": None, "hidden": None, "epochs": 1}


def test_times_are_known_by_name_and_values_in_any_epoch_unit(quick):
    random = np.random.default_rng(0)
    seconds = 1_650_000_000 + random.choice(random.integers(3_000_000, size=200), 900)
    spans = random.choice(random.exponential(20_000, 200).astype(int), 900)
    moments = {
        "time_ms": seconds * 1000,
        "event_time_ms": seconds * 1000 + 7,
        "ts_us": seconds * 10**6,
        "timestampNanos": seconds * 10**9,
        "unixtime": seconds,
        "created": seconds + 0.5,
    }
    others = {
        "play_time_ms": spans,
        "watch_time_ns": (spans + 900) * 10**6,
        "time_id": seconds,
        "account": seconds,
    }
    roles = quick({"label": random.random(900) < 0.5} | moments | others, **FAST).roles
    assert {name for name, role in roles.items() if role == "time"} == set(moments)
