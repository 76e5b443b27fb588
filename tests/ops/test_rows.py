import torch
from torch.testing import assert_close

from leanrec.ops import rows


def run(dim):
    generator = torch.Generator().manual_seed(dim)
    records = torch.rand(50, dim + 2, generator=generator) + 0.1
    records[:, -1] = 0
    seen = []
    for step in range(4):
        picked = torch.randperm(50, generator=generator)[:20]
        seen.append(rows.gather(records, picked, 0.1 * step))
        grad = torch.randn(20, dim, generator=generator)
        rows.update(records, picked, 0.1 * step, seen[-1], grad, 0.3)
    rows.apply_decay(records, 0.5)
    return seen, records


def test_kernels_agree_with_the_torch_forms(monkeypatch):
    fast = [run(dim) for dim in range(1, 129)]
    monkeypatch.setattr(rows, "use_kernels", lambda tensor: False)
    assert_close(fast, [run(dim) for dim in range(1, 129)])
