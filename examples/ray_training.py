"""Train one model on several workers of a Ray cluster, with Ray Train.

    python examples/ray_training.py DATA OPTIONS.toml FOLDER [WORKERS]

OPTIONS.toml holds options of `leanrec train`, such as `label = "click"`. The model and its
checkpoint go to FOLDER. Every worker must reach these paths, so on a cluster give URIs such as
s3://bucket/logs, or absolute paths on a shared disk.

Ray Train joins the workers in a process group, as torchrun does. If a worker dies, Ray starts them
all again, and they go on from the checkpoint.
"""

import sys

from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

import leanrec

THREADS = 1


def train(job):
    leanrec.train(**job, distributed=True, threads=THREADS)


if __name__ == "__main__":
    data, config, folder, *workers = sys.argv[1:]
    job = {
        "data": data,
        "config": config,
        "out": f"{folder}/model.leanrec",
        "checkpoint": f"{folder}/state",
    }
    TorchTrainer(
        train,
        train_loop_config=job,
        scaling_config=ScalingConfig(
            num_workers=int(workers[0]) if workers else 2, resources_per_worker={"CPU": THREADS}
        ),
        run_config=RunConfig(
            storage_path=f"{folder}/ray", failure_config=FailureConfig(max_failures=2)
        ),
    ).fit()
    print(leanrec.load(job["out"]))
