"""The usual deployment: a float32 PyTorch DeepFM, dictionaries, and a FastAPI handler.

    python benchmarks/plain.py ROWS.parquet DIM HIDDEN PORT

Its weights are random, which changes nothing about its speed.
"""

import sys
from itertools import pairwise

import pyarrow.parquet as pq
import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from torch import nn


class DeepFM(nn.Module):
    """One table for all the fields, with the linear weight as its last column."""

    def __init__(self, ids, fields, dim, hidden):
        super().__init__()
        self.table = nn.Embedding(ids, dim + 1)
        layers = [nn.Linear(*sizes) for sizes in pairwise([fields * dim, *hidden, 1])]
        self.tower = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])

    def forward(self, ids):
        rows = self.table(ids)
        vectors = rows[..., :-1]
        pairs = 0.5 * (vectors.sum(1).square() - vectors.square().sum(1)).sum(1)
        return (rows[..., -1].sum(1) + pairs + self.tower(vectors.flatten(1))[:, 0]).sigmoid()


class Plain:
    """Scores rows of single IDs like those of `table`."""

    def __init__(self, table, dim, hidden):
        self.codes, count = {}, 1
        for name in table.drop_columns("label").column_names:
            values = table[name].unique().to_pylist()
            self.codes[name] = {value: count + at for at, value in enumerate(values)}
            count += len(values)
        self.net = DeepFM(count, len(self.codes), dim, hidden).eval()

    @torch.inference_mode()
    def predict(self, rows):
        ids = [[codes.get(row[name], 0) for name, codes in self.codes.items()] for row in rows]
        return self.net(torch.tensor(ids)).tolist()


if __name__ == "__main__":
    path, dim, hidden, port = sys.argv[1:]
    torch.set_num_threads(1)  # faster at these sizes
    plain, app = Plain(pq.read_table(path), int(dim), [*map(int, hidden.split(","))]), FastAPI()

    @app.post("/predict")
    async def predict(request: Request):
        return JSONResponse({"scores": plain.predict((await request.json())["rows"])})

    @app.get("/health")
    async def health():
        return {}

    uvicorn.run(app, port=int(port), access_log=False)
