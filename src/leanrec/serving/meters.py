"""The Prometheus metrics. With several workers, they add up through files in a shared folder."""

import functools
import os
from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_OWN = CollectorRegistry()
_BUCKETS = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)


def _counter(name: str, purpose: str, *labels: str) -> Counter:
    return Counter(f"leanrec_{name}", purpose, labels, registry=_OWN)


REQUESTS = _counter("requests", "Requests answered.", "route", "status")
ROWS = _counter("rows", "Rows scored.")
RELOADS = _counter("reloads", "Replaced model files.", "outcome")
LATENCY = Histogram(
    "leanrec_request_latency_seconds", "Time to answer.", ["route"], buckets=_BUCKETS, registry=_OWN
)
_IDS = _counter("ids", "IDs scored.", "column")
_UNSEEN = _counter("unseen_ids", "IDs scored that have no row of their own.", "column")


@functools.cache
def _of_column(name: str) -> tuple[Counter, Counter]:
    return _UNSEEN.labels(name), _IDS.labels(name)


def count_ids(fields: list[str], counts: np.ndarray) -> None:
    """Take in the `unseen` counts of `predict`."""
    for name, unseen, ids in zip(fields, *counts.tolist(), strict=True):
        if not ids:
            continue
        unseen_counter, id_counter = _of_column(name)
        id_counter.inc(ids)
        if unseen:
            unseen_counter.inc(unseen)


class _WithShares:
    def collect(self) -> Iterator[Metric]:
        source = multiprocess.MultiProcessCollector(None) if FOLDER in os.environ else _OWN
        ids: dict[str, float] = {}
        unseen: dict[str, float] = {}
        totals = {"leanrec_ids_total": ids, "leanrec_unseen_ids_total": unseen}
        for metric in source.collect():
            yield metric
            for sample in metric.samples:
                if sample.name in totals:
                    totals[sample.name][sample.labels["column"]] = sample.value
        purpose = "The share of the IDs scored so far that have no row of their own."
        shares = GaugeMetricFamily("leanrec_unseen_share", purpose, labels=["column"])
        for name, count in ids.items():
            shares.add_metric([name], unseen.get(name, 0) / max(count, 1))
        yield shares


def exposition() -> bytes:
    """All the metrics, as Prometheus reads them."""
    return generate_latest(_WithShares())
