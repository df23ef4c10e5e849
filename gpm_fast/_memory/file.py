"""The memory file: safetensors, with the description as JSON in its metadata."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpm_fast._distributed.group import first_come, is_distributed
from gpm_fast._memory import migrate
from gpm_fast._memory.format import FORMAT, State, check_header, from_dict
from gpm_fast._utils import replacing

FilePath = str | os.PathLike[str]
# This is the memory's name in a folder. Hugging Face's Trainer uploads none that starts with "_".
CHECKPOINT_FILE = "_gpm_memory.safetensors"
FORMER_FILE = migrate.FORMER_FILE
_TENSOR_KEYS = ("bases", "tensors")


def write(path: FilePath, data: dict[str, Any]) -> None:
    """Write a memory file. An old one is replaced only once the new one has reached the disk."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir() or target.is_dir():
        cause = "it is a folder" if target.is_dir() else f"there is no folder {target.parent}"
        raise OSError(f"cannot save to {path}: {cause}")
    _check_replaceable(path, target, any(basis.numel() for basis in data["bases"].values()))
    description = {k: v for k, v in data.items() if k not in ("format", "version", *_TENSOR_KEYS)}
    tensors, text = data["bases"] | data["tensors"], json.dumps(description)
    metadata = {"format": data["format"], "version": str(data["version"]), "memory": text}
    metadata["checksum"] = _checksum(text, tensors)
    try:
        with replacing(target) as draft:
            save_file(tensors, draft, metadata)
    except (SafetensorError, OSError) as error:
        raise OSError(f"cannot save to {path}, which is as it was: {error}") from error


def stored_directions(path: Path) -> int | None:
    """Return how many columns a memory file's bases have, or None for any other file."""
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        if (file.metadata() or {}).get("format") == FORMAT:
            bases = [key for key in file.keys() if key.startswith("basis.")]  # noqa: SIM118
            return sum(sum(file.get_slice(key).get_shape()[1:]) for key in bases)
    return None


def _check_replaceable(path: FilePath, target: Path, has_directions: bool) -> None:
    """Refuse to overwrite another kind of file, or a memory by an empty one."""
    if not target.exists() or (target.is_file() and not target.stat().st_size):
        return
    if not target.is_file() or (directions := stored_directions(target)) is None:
        cause = "it is no gpm_fast memory, or a damaged one"
    elif directions and not has_directions:
        cause = "it holds a memory, and this one is empty; did you mean to load it?"
    else:
        return
    raise FileExistsError(f"save will not replace {path} unless you remove it first: {cause}")


def write_once(
    path: FilePath, identity: Callable[[], str], data: Callable[[], dict[str, Any]]
) -> None:
    """Write the file once, however many processes save this memory to it. The others wait."""
    if not is_distributed():
        return write(path, data())
    target = Path(path).expanduser().resolve()

    def write_and_stamp() -> str:
        write(path, data())
        return _stamp(target)

    stamp = first_come(f"file/{target} {identity()}", write_and_stamp)
    # The first process may have failed, or written to another disk, or the file has changed since.
    if not stamp or stamp != _stamp(target):
        write(path, data())
    return None


def _stamp(path: Path) -> str:
    """Return a text that changes when the file is replaced, or "" if there is none."""
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
    return ""


def located(path: FilePath) -> Path:
    """Return a file's own path, or that of a folder's memory with the most recordings."""
    target = Path(path).expanduser()
    if not target.is_dir():
        return target
    own, former = target / CHECKPOINT_FILE, target / FORMER_FILE
    if not (own.exists() and former.exists()):
        return former if former.exists() else own
    # Both are read whole, so that a damaged count cannot select the older one in silence.
    return max(own, former, key=lambda found: read(found).memory.recordings)


def read(path: FilePath) -> State:
    """Read a memory file, or the one in a checkpoint's folder."""
    path = target = located(path)
    target.open("rb").close()  # This gives the usual error for a missing file.
    try:
        with safe_open(target, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("version", "")
            head = {
                "format": metadata.get("format"),
                "version": int(version) if version.isdecimal() else version,
            }
            check_header(str(path), *head.values())  # before the tensors of a whole model are read
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    # The last three come from torch, which refuses vast shapes.
    except (SafetensorError, RuntimeError, OverflowError, TypeError) as error:
        raise ValueError(f"{path} is cut short, or is no safetensors file ({error})") from error
    try:
        description = dict(json.loads(metadata["memory"]))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its description cannot be read") from error
    state = from_dict(str(path), description | head | dict.fromkeys(_TENSOR_KEYS, tensors))
    # It comes last, since the checks above can say what is damaged.
    has_checksum = migrate.needs_checksum(head["version"]) or "checksum" in metadata
    if has_checksum and metadata.get("checksum") != _checksum(metadata["memory"], tensors):
        raise ValueError(f"{path} is damaged: its content does not match its checksum")
    return state


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    digest = sha256(description.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
