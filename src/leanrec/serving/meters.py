"""The Prometheus metrics. With several workers, they add up through files in a shared folder."""

import functools
import os
from collections.abc import Iterator

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess
from prometheus_client.metrics_core import GaugeMetricFamily, Metric

from leanrec.runtime.drift import new_shares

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
_UNSEEN = _counter("unseen_ids", "IDs with no row, and numbers out of range.", "column")
_PRUNED = _counter("pruned_ids", "As many of those as the training rows would have had.", "column")


@functools.cache
def _of_column(name: str) -> tuple[Counter, Counter, Counter]:
    return _UNSEEN.labels(name), _IDS.labels(name), _PRUNED.labels(name)


def count_ids(fields: list[str], counts: np.ndarray, pruned: np.ndarray) -> None:
    """Take in the `unseen` counts of `predict`."""
    for name, unseen, ids, share in zip(fields, *counts.tolist(), pruned.tolist(), strict=True):
        if not ids:
            continue
        unseen_counter, id_counter, pruned_counter = _of_column(name)
        id_counter.inc(ids)
        if unseen:
            unseen_counter.inc(unseen)
        if share:
            pruned_counter.inc(share * ids)


class _WithShares:
    def collect(self) -> Iterator[Metric]:
        source = multiprocess.MultiProcessCollector(None) if FOLDER in os.environ else _OWN
        ids: dict[str, float] = {}
        unseen: dict[str, float] = {}
        pruned: dict[str, float] = {}
        totals = {"leanrec_ids_total": ids, "leanrec_unseen_ids_total": unseen}
        totals["leanrec_pruned_ids_total"] = pruned
        for metric in source.collect():
            yield metric
            for sample in metric.samples:
                if sample.name in totals:
                    totals[sample.name][sample.labels["column"]] = sample.value
        purpose = "The share of the values scored so far that training did not have."
        shares = GaugeMetricFamily("leanrec_unseen_share", purpose, labels=["column"])
        for name, count in ids.items():
            counts = np.array([unseen.get(name, 0), count])
            shares.add_metric(
                [name], float(new_shares(counts, pruned.get(name, 0) / max(count, 1)))
            )
        yield shares


def exposition() -> bytes:
    """All the metrics, as Prometheus reads them."""
    return generate_latest(_WithShares())
