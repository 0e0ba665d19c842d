"""Reading and writing .npy, .npz and .safetensors files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Array = NDArray[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


def format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".safetensors"):
        raise ValueError(f"{path} must be a .npy, .npz or .safetensors file")
    return suffix


def _read_npy(file: IO[bytes]) -> Array:
    array: Array = np.lib.format.read_array(file, allow_pickle=False)
    # The format has no name for bfloat16, so NumPy saves it as two untyped bytes.
    if array.dtype == np.dtype("V2"):
        array = array.view(BFLOAT16)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def read_all(path: Path) -> dict[str, Array]:
    """The file's arrays by name. That of a .npy file has the empty name."""
    suffix = format_of(path)
    try:
        if suffix == ".safetensors":
            return safetensors.numpy.load_file(path)
        if suffix == ".npz":
            with ZipFile(path) as archive:
                return {
                    Path(name).stem: _read_npy(archive.open(name)) for name in archive.namelist()
                }
        with path.open("rb") as file:
            return {"": _read_npy(file)}
    except Exception as error:  # Damage makes these libraries raise a dozen kinds.
        reason = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {reason}") from None


def pick(arrays: Mapping[str, Array], name: str, path: Path) -> Array:
    if name not in arrays:
        held = ", ".join(filter(None, arrays)) or "no named tensor"
        raise ValueError(f"{path} has no tensor '{name}': it holds {held}")
    return arrays[name]


def read(path: Path, name: str) -> Array:
    """The file's only array, or else the one so named."""
    arrays = read_all(path)
    return next(iter(arrays.values())) if len(arrays) == 1 else pick(arrays, name, path)


def _save(file: IO[bytes], suffix: str, name: str, array: Array) -> None:
    if suffix == ".safetensors":
        file.write(safetensors.numpy.save({name: np.ascontiguousarray(array)}))
        return
    widened: Any = array.astype(np.float32) if array.dtype == BFLOAT16 else array
    if suffix == ".npz":
        np.savez(file, **{name: widened})
    else:
        np.save(file, widened)


def write(files: Mapping[Path, tuple[str, Array]]) -> None:
    """Writes a named array to each path. No path is touched until every file is complete."""
    drafts = {path: path.with_name(f".{path.name}.{os.getpid()}") for path in files}
    try:
        for path, (name, array) in files.items():
            with drafts[path].open("wb") as file:
                _save(file, format_of(path), name, array)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)
