"""A bundle's kernels as LLVM code that suits any model and any processor.

Numba writes it in a process of its own, in which no kernel is tuned for this machine. That takes
a while, so the code is kept beside the other compiled kernels.
"""

import hashlib
import inspect
import logging
import os
import pickle
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np

from leanrec.export.bundle.image import Placed, mapped
from leanrec.kernels.bundle import maths, recommending, retriever, rows, scoring, unpacking
from leanrec.kernels.compiler import cache, lowering, numba_internals
from leanrec.storage.atomic import replacing

MATHS = ("exp", "log", "sin", "cos")
"""The code calls each of these, and `fmuladd`, as `own.NAME`. The caller defines those."""
_KERNELS = {  # by the type of their first argument. The others are int64.
    unpacking.Packed: [unpacking.unpack],
    rows.Names: [rows.name],
    scoring.Scorer: [scoring.prepare, scoring.predict],
    retriever.Retriever: [retriever.prepare, recommending.predict, recommending.rank],
    float: [getattr(maths, name) for name in MATHS],
}

_log = logging.getLogger(__name__)


def _example(leaf: Any) -> Any:
    return np.zeros((2,) * len(leaf.shape), leaf.dtype) if isinstance(leaf, Placed) else leaf


def _translate(examples: list[Any]) -> bytes:
    """Bitcode in which each kernel is called `kernel.NAME`."""
    numba_internals.stop_at_llvm()
    whole = None
    names = {}
    for example in examples:
        for kernel in _KERNELS[type(example)]:
            others = [numba.int64] * (len(inspect.signature(kernel.py_func).parameters) - 1)
            module, name = numba_internals.llvm_of(kernel.callee, [numba.typeof(example), *others])
            names[name] = f"kernel.{kernel.__name__}"
            if whole is None:
                whole = module.clone()
            else:
                whole.link_in(module, preserve=True)
    assert whole
    for name, short in names.items():
        whole.get_function(name).name = short
    text = re.sub(rf"@llvm\.({'|'.join(MATHS)}|fmuladd)\.\w+", r"@own.\1", str(whole))
    whole = llvm.parse_assembly(text)
    for value in (*whole.functions, *whole.global_variables):
        if not value.is_declaration and not value.name.startswith("kernel."):
            value.linkage = "internal"
    # Only passes that assume nothing of the target, such as the size of a pointer.
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    machine = llvm.Target.from_default_triple().create_target_machine()
    passes.run(whole, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return whole.as_bitcode()


def bitcode(arguments: list[Any]) -> bytes:
    """Of the kernels whose first arguments are like these."""
    examples = [*mapped(tuple(arguments), _example), 0.0]
    kinds = numba.__version__, llvm.llvm_version_info, [str(numba.typeof(one)) for one in examples]
    digest = hashlib.sha256(repr(kinds).encode() + Path(__file__).read_bytes())
    name = f"bundle-{digest.hexdigest()[:16]}.bc"
    paths = [folder / name for folder in cache.folders(unpacking.unpack)]
    for path in paths:
        with suppress(OSError):
            return path.read_bytes()
    settings = {lowering.FOR_BUNDLES: "1", "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    _log.info("Compiling the kernels for bundles. Later exports are quicker.")
    code = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps(examples),
        stdout=subprocess.PIPE,
        env=os.environ | settings,
        check=True,
    ).stdout
    for path in paths:
        with suppress(OSError, ValueError):  # a folder that is read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as stream:
                stream.write(code)
            cache.remove_outdated(path.parent)
            break
    return code


if __name__ == "__main__":
    sys.stdout.buffer.write(_translate(pickle.load(sys.stdin.buffer)))
