"""Writing a bundle's folder."""

import json
import os
import re
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from leanrec.errors import OptionError
from leanrec.export.bundle import calls, kernels, programs, targets
from leanrec.export.bundle.image import Image
from leanrec.features import ids
from leanrec.features.catalogue import HISTORY, ITEM, USER
from leanrec.kernels.bundle import cells, recommending, rows
from leanrec.modelfile.contents import ModelFile
from leanrec.storage.atomic import replacing
from leanrec.stores import Location, as_path

_MARK = b"A leanrec bundle"  # near the start of each text file
_SCRIPTS = ("model.mjs", "model.d.mts", "package.json")
_NATIVE = ("model.h", "model.py")
_MOST_BYTES = 2**31  # of a model's memory or its image
_MOST_LISTED = 4000  # characters of the columns' names in the header and the types
_MOST_ADDED = 60_000  # bytes, beyond the model file's and without the static library
_TYPES = {"categorical": "Id", "list": "Ids", "numeric": "Numeric", "time": "Time"}
_ONLY_PREDICTS = """def recommend(*given, **named):
    raise ValueError("This model was trained on labelled rows, and only predicts.")


similar = recommend
"""
_FOR_RECOMMENDERS = {  # a part of a file, and what stands for it in other bundles
    "model.h": (r"#if LEANREC_ITEMS\n.*?#endif\n\n", ""),
    "model.py": (r"def _rank\(.*", _ONLY_PREDICTS),
}


def _about(model: ModelFile, costs: rows.Costs) -> dict[str, Any]:
    """What `model.mjs` and `model.py` read of a model. So their own code is the same for all."""
    schema = model.schema
    needs = [[at] for at, name in enumerate(schema.names) if name not in schema.joined]
    if model.encoder:
        needs = [[ITEM], [USER, HISTORY] if model.users else [HISTORY]]
    return {
        "columns": [[one.name, one.role, ids.is_tidied(one.holds)] for one in schema.columns],
        "needs": needs,
        "outputs": list(model.objective.names),
        "items": len(model.catalogue.ids) if model.catalogue else 0,
        "users": model.users is not None,
        "scratch": costs[:3],
        "limits": [costs.most_items, cells.MOST_BYTES, recommending.MOST_CHOICES],
    }


def contents_of(model: ModelFile) -> calls.Contents:
    """All that the model's library holds, for any target."""
    image = Image()
    program = (programs.retriever if model.encoder else programs.scorer)(image, model)
    groups = {
        "about": [json.dumps(_about(model, program.costs), separators=(",", ":"))],
        "column": model.schema.names,
        "output": list(model.objective.names),
    }
    texts = [text.replace("\0", "\ufffd") + "\0" for group in groups.values() for text in group]
    stored: Any = image.store(np.frombuffer("".join(texts).encode(), np.uint8))
    names = {}
    first = 0
    for kind, group in groups.items():
        names[kind] = rows.Names(stored, first, len(group))
        first += len(group)
    contents = calls.Contents(*image.finish(), program, names)
    if max(contents.model_size, len(contents.image)) >= _MOST_BYTES:
        raise OptionError("A bundle's model must take under 2 GB. Train with a smaller --budget.")
    return contents


def _quoted(name: str) -> str:
    """A string literal of JavaScript that is also harmless within a comment of C."""
    return re.sub(r"[^\w .:-]", lambda match: _escaped(match[0]), name, flags=re.ASCII).join('""')


def _escaped(letter: str) -> str:
    units = letter.encode("utf-16-be").hex()
    return "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))


def _texts(
    model: ModelFile, contents: calls.Contents, names: tuple[str, ...], tight: bool
) -> dict[str, bytes]:
    schema = model.schema
    listed = [(_quoted(column.name), column.role) for column in schema.columns]
    if tight or sum(len(name) + 20 for name, _ in listed) > _MOST_LISTED:
        listed = []
    costs = contents.model.costs
    outputs = model.objective.outputs
    values = {
        "column_list": "".join(f"\n *   {at} {n}: {role}" for at, (n, role) in enumerate(listed)),
        "row_fields": "".join(f"\n  {name}?: {_TYPES[role]};" for name, role in listed),
        "prediction": "number" if outputs == 1 else "number[]",
        "model_type": "Recommender" if model.encoder else "Model",
        "columns": len(schema.columns),
        "outputs": outputs,
        "items": len(model.catalogue.ids) if model.catalogue else 0,
        "model_size": contents.model_size,
        "most_bytes": cells.MOST_BYTES,
        "most_choices": recommending.MOST_CHOICES,
        **costs._asdict(),
    }
    texts = {}
    for name in names:
        text = resources.files(__package__).joinpath("files", name).read_text(encoding="utf-8")
        if name in _FOR_RECOMMENDERS and not model.encoder:
            text = re.sub(*_FOR_RECOMMENDERS[name], text, flags=re.DOTALL)
        is_template = name in ("model.h", "model.d.mts")
        texts[name] = (Template(text).substitute(values) if is_template else text).encode()
    return texts


def _files(
    model: ModelFile, target: targets.Target, texts: tuple[str, ...], most_bytes: int
) -> dict[str, bytes]:
    """The bundle, with tight code if only that keeps it within `most_bytes`."""
    contents = contents_of(model)
    source = calls.source(contents, target)
    bitcode = kernels.bitcode([contents.packed, contents.names["about"], contents.model])
    exports = re.findall(r"@(leanrec_\w+)", source)

    def made(tight: bool) -> dict[str, bytes]:
        code = targets.object_code(bitcode, source, target, tight)
        return _texts(model, contents, texts, tight) | targets.link(code, target, exports)

    def fits(files: dict[str, bytes]) -> bool:
        return sum(len(files[name]) for name in files if name != targets.STATIC) <= most_bytes

    if fits(quick := made(tight=False)):
        return quick
    return small if fits(small := made(tight=True)) else quick


def _check_folder(folder: Location, names: tuple[str, ...]) -> None:
    """Refuse to replace any file but those of an earlier bundle, which has its own text files."""
    if folder.is_file():
        raise OptionError(f"{folder} is a file. Give --bundle a folder.")
    taken = [name for name in names if (folder / name).is_file()]
    texts = [name for name in taken if name not in targets.LIBRARIES]
    foreign = [name for name in texts if _MARK not in (folder / name).read_bytes()[:200]]
    if others := foreign or (taken if not texts else []):
        raise OptionError(
            f"{folder / others[0]} is no part of a bundle. Write to another folder, or delete it."
        )


def write_bundle(
    model: ModelFile, nbytes: int, given: str | os.PathLike[str], target_name: str
) -> None:
    """Compile a model of `nbytes` for a target. No file is touched until all have been made."""
    target = targets.target_named(target_name)
    programs.check_covered(model)
    folder = as_path(given)
    texts = _SCRIPTS if target.is_wasm else _NATIVE
    libraries = targets.LIBRARIES[:1] if target.is_wasm else targets.LIBRARIES[1:]
    _check_folder(folder, (*texts, *libraries))
    if isinstance(folder, Path):
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OptionError(f"Cannot make the folder {folder}: {error.strerror}.") from None
    files = _files(model, target, texts, nbytes + _MOST_ADDED)
    for name, data in files.items():
        with replacing(folder / name) as stream:
            stream.write(data)
    for name in set(libraries) - set(files):  # another target's, of an earlier model
        if (folder / name).is_file():
            (folder / name).unlink()
