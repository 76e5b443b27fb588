"""`compress`: packing the embedding tables of any trained PyTorch model into a budget."""

import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from leanrec.compression.stand_ins import PackedTable, StandIn, Table
from leanrec.errors import BudgetError, ModelFileError, OptionError, choices
from leanrec.host.torch_defaults import usual_autograd, usual_defaults
from leanrec.host.torch_internals import tree_leaves, tree_map_only
from leanrec.nn import Embedder, TableEmbedding, allocation, curvature, tiers
from leanrec.nn.methods import adaptive
from leanrec.sizes import format_size, parse_size
from leanrec.storage.keyindex import KeyIndex
from leanrec.storage.tiered import Group, TieredRows

Loss = Callable[[Any, Any], Tensor]
_PACKED = ".source.packed"
_CHECKED_BATCHES = 20


@dataclass(frozen=True)
class TableReport:
    """One table, and the `modules` that share it. `kept_rows` have a vector of their own."""

    modules: tuple[str, ...]
    rows: int
    kept_rows: int
    dim: int
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class Report:
    """What `compress` did. The losses are means over the first few batches."""

    tables: tuple[TableReport, ...]
    bytes_before: int
    bytes_after: int
    loss_before: float
    loss_after: float

    @property
    def ratio(self) -> float:
        return self.bytes_before / self.bytes_after

    def __str__(self) -> str:
        lines = [
            f"{', '.join(table.modules)}: {format_size(table.bytes_before)} -> "
            f"{format_size(table.bytes_after)}, {table.kept_rows:,} of {table.rows:,} rows kept"
            for table in self.tables
        ]
        return "\n".join(lines) + (
            f"\nIn all: {format_size(self.bytes_before)} -> {format_size(self.bytes_after)} "
            f"({self.ratio:.1f} times smaller). "
            f"Loss {self.loss_before:.4g} -> {self.loss_after:.4g}."
        )


def _groups(net: nn.Module, exclude: Collection[str]) -> list[dict[str, Table]]:
    """The tables by name, in groups that share one weight."""
    modules = dict(net.named_modules(remove_duplicate=False))
    if isinstance(net, Table):
        raise OptionError(
            "A table cannot be replaced in place. Wrap it, as in nn.Sequential(table)."
        )
    if unknown := set(exclude) - set(modules):
        name = min(unknown)
        raise OptionError(f"The model has no module {name!r}. {choices(name, modules)}")
    groups: dict[int, dict[str, Table]] = {}
    for name, module in modules.items():
        if isinstance(module, Table):
            groups.setdefault(id(module.weight), {})[name] = module
    for key, group in list(groups.items()):
        if any(f"{name}.".startswith(f"{out}.") for name in group for out in exclude):
            del groups[key]
    for name, weight in net.named_parameters(remove_duplicate=False):
        if (group := groups.get(id(weight), {})) and name.rpartition(".")[0] not in group:
            first = next(iter(group))
            raise OptionError(
                f"{first}.weight is also {name}, which reads it directly. Leave it as it is with "
                f"exclude=[{first!r}]."
            )
    for name, table in (item for group in groups.values() for item in group.items()):
        own = type(table).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward)
        only_weight = set(dict(table.named_parameters())) == {"weight"}
        if own or not only_weight or not table.weight.detach().isfinite().all():
            raise OptionError(
                f"{name} is no plain table of finite weights. Leave it out with exclude=[{name!r}]."
            )
    if not groups:
        raise OptionError("The model has no nn.Embedding or nn.EmbeddingBag to compress.")
    return list(groups.values())


def _swap(net: nn.Module, modules: Mapping[str, nn.Module]) -> None:
    for name, module in modules.items():
        net.set_submodule(name, module)


def _stand_ins(groups: list[dict[str, Table]], sources: Iterable[Any]) -> dict[str, nn.Module]:
    """Modules that were one object stay one object."""
    made: dict[int, StandIn] = {}
    return {
        name: made.setdefault(id(table), StandIn(name, table, source))
        for group, source in zip(groups, sources, strict=True)
        for name, table in group.items()
    }


@contextmanager
def _trying(net: nn.Module, modules: Mapping[str, nn.Module]) -> Iterator[None]:
    """Within the block, the model is in evaluation mode and has these modules."""
    modes = [(module, module.training) for module in net.modules()]
    before = {name: net.get_submodule(name) for name in modules}
    try:
        _swap(net.eval(), modules)
        yield
    finally:
        _swap(net, before)
        for module, training in modes:
            module.training = training


class _Probe:
    """Gives a table's rows, and sums the squares of the loss's gradients at them."""

    def __init__(self, group: dict[str, Table]) -> None:
        table = next(iter(group.values()))
        values = table.weight.detach().float()
        if table.max_norm:
            values = values.renorm(table.norm_type, 0, table.max_norm)
        self.values = values
        self.nbytes = table.weight.nbytes
        self.read: list[tuple[Tensor, Tensor]] = []
        self._squares, self._counts = np.zeros((2, len(values)))
        self._products = np.zeros((values.shape[1],) * 2)
        padding = {one.padding_idx for one in group.values() if isinstance(one, nn.Embedding)}
        self.exact = {row: self.values[row].cpu().numpy() for row in padding if row is not None}

    def __call__(self, rows: Tensor) -> Tensor:
        vectors = self.values[rows].requires_grad_()
        self.read.append((rows, vectors))
        return vectors

    def add(self, rows: Tensor, grads: Tensor) -> None:
        places = rows.cpu().numpy()
        wide = grads.double().cpu().numpy()
        self._squares[places] += np.square(wide).mean(1)
        self._counts[places] += 1
        self._products += wide.T @ wide

    def table(self, usual: float) -> tiers.Table:
        """Row 0 stands for the rows that are dropped. A table that nothing read weighs `usual`."""
        values = self.values.cpu().numpy()
        squares = self._squares if self._squares.any() else self._squares + usual
        return curvature.table(
            np.r_[values.mean(0, keepdims=True), values],
            np.r_[0, squares],
            np.r_[0, self._counts],
            1,
            self._products,
            np.arange(len(values)),
            False,
        )

    @property
    def least(self) -> float:
        return self._squares[self._squares > 0].min(initial=np.inf)


def _scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.isfinite().all():
        raise OptionError("loss(net, batch) must give one finite number, as a tensor.")
    return value


class _CopyingInferenceTensors(TorchFunctionMode):
    """Autograd refuses weights and batches that were made in inference mode, but takes copies."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Tensor, _ordinary, (args, kwargs or {}))
        return function(*args, **kwargs)


def _ordinary(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if tensor.is_inference() else tensor


def _measure(net: nn.Module, probes: list[_Probe], batches: Iterable[Any], loss: Loss) -> None:
    for batch in batches:
        held = tree_leaves([batch, list(net.parameters()), list(net.buffers())])
        copying = any(isinstance(one, Tensor) and one.is_inference() for one in held)
        with _CopyingInferenceTensors() if copying else nullcontext():
            value = _scalar(loss(net, batch))
        read = [(probe, *one) for probe in probes for one in probe.read]
        if read and value.requires_grad:
            inputs = [vectors for _, _, vectors in read]
            grads = torch.autograd.grad(value, inputs, allow_unused=True)
            for (probe, rows, _), grad in zip(read, grads, strict=True):
                if grad is not None:
                    probe.add(rows, grad.nan_to_num(0, 0, 0))
        for probe in probes:
            probe.read.clear()
    if all(probe.least == np.inf for probe in probes):
        raise OptionError("The loss has no gradient in any table. Check `batches` and `loss`.")


@usual_defaults()
def _packed(probes: list[_Probe], budget: int) -> list[bytes]:
    """Each table's stored form, with the least damage that the budget allows."""
    usual = min(probe.least for probe in probes)
    tables = [probe.table(usual) for probe in probes]
    # Only ratios matter, and a mean loss has tiny gradients.
    scale = len(tables) / sum(table.weights.mean() for table in tables)
    for table in tables:
        table.weights = table.weights * np.float32(scale)

    def arranged(shares: list[allocation.Share]) -> list[tuple[KeyIndex, list[Group]]]:
        return [adaptive.arrange([share]) for share in shares]

    def size(parts: list[tuple[KeyIndex, list[Group]]]) -> int:
        pairs = zip(parts, probes, strict=True)
        return sum(
            PackedTable.size(adaptive.size_template(*part), probe.exact) for part, probe in pairs
        )

    nothing = KeyIndex.build([np.empty(0, np.int64)], [False])
    parts = [(nothing, [allocation.empty_group(table.values.shape[1])]) for table in tables]
    if size(parts) > budget:
        raise BudgetError(budget, size(parts), "Raise the budget.")
    stake = sum(table.weights @ np.square(table.values).sum(1) for table in tables)
    shares = allocation.allocate(tables, lambda s: size(arranged(s)), budget, 1e-6 * stake + 1e-12)
    embedders = (
        Embedder(index, TableEmbedding.of(TieredRows.pack(groups)), 32)
        for index, groups in (arranged(shares) if shares else parts)
    )
    return [PackedTable.encode(e.state(), p.exact) for e, p in zip(embedders, probes, strict=True)]


@torch.no_grad()
def _mean_loss(net: nn.Module, batches: list[Any], loss: Loss) -> float:
    return float(np.mean([_scalar(loss(net, batch)).item() for batch in batches]))


@usual_autograd()  # `net` and `loss` keep the host's default type and device
def compress(
    net: nn.Module,
    budget: str | int,
    batches: Iterable[Any],
    loss: Loss,
    *,
    exclude: Collection[str] = (),
) -> Report:
    """Replace every `nn.Embedding` and `nn.EmbeddingBag` of a trained `net` by a packed table.

    `budget` covers those tables in the `state_dict`. One pass over `batches` measures how much each
    row matters to `loss(net, batch)`. Modules named in `exclude` stay as they are. If anything
    fails, so does all of `net`.
    """
    limit = parse_size(budget)
    groups = _groups(net, [exclude] if isinstance(exclude, str) else exclude)
    stream = iter(batches)
    probes = [_Probe(group) for group in groups]
    if not (first := list(itertools.islice(stream, _CHECKED_BATCHES))):
        raise OptionError(
            "`batches` is empty. Give some of the rows that the model was trained on."
        )
    with _trying(net, _stand_ins(groups, probes)):
        _measure(net, probes, itertools.chain(first, stream), loss)
        before = _mean_loss(net, first, loss)
    data = _packed(probes, limit)
    sources = [
        PackedTable(one).to(probe.values.device) for one, probe in zip(data, probes, strict=True)
    ]
    with _trying(net, packed := _stand_ins(groups, sources)):
        after = _mean_loss(net, first, loss)
    _swap(net, packed)
    tables = []
    for group, probe, source, stored in zip(groups, probes, sources, data, strict=True):
        rows, dim = probe.values.shape
        kept = source.embedder.index.rows - 1
        tables.append(TableReport(tuple(group), rows, kept, dim, probe.nbytes, len(stored)))
    bytes_before = sum(probe.nbytes for probe in probes)
    return Report(tuple(tables), bytes_before, sum(map(len, data)), before, after)


def restore(net: nn.Module, state: Mapping[str, Any] | str | os.PathLike[str]) -> nn.Module:
    """Load the `state_dict` of a compressed model, or a file of one, into a fresh `net`.

    Its tables may be on the meta device, so that they never take any memory.
    """
    loaded = state if isinstance(state, Mapping) else torch.load(state, "cpu", weights_only=True)
    stored = {
        name.removesuffix(_PACKED): one for name, one in loaded.items() if name.endswith(_PACKED)
    }
    if not stored:
        raise ModelFileError("The state has no packed table. Load it with net.load_state_dict.")
    modules = dict(net.named_modules(remove_duplicate=False))
    groups = dict[bytes, dict[str, Table]]()
    for name, data in stored.items():
        if not isinstance(table := modules.get(name), Table):
            raise ModelFileError(f"The state has a packed table {name!r}, and the model has none.")
        groups.setdefault(data.cpu().numpy().tobytes(), {})[name] = table
    packed = _stand_ins(list(groups.values()), map(PackedTable, groups))
    for name, module in packed.items():
        assert isinstance(module, StandIn) and isinstance(module.source, PackedTable)
        if module.source.embedder.shape[1] != module.embedding_dim:
            raise ModelFileError(f"The packed table {name!r} has another size than the model's.")
        module.to(module.like.device)
    with _trying(net, packed):
        net.load_state_dict(loaded, assign=any(weight.is_meta for weight in net.parameters()))
    _swap(net, packed)
    return net
