"""The memory file: safetensors, with the description as JSON in its metadata."""

import json
import os
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpm_fast._distributed.group import first_come, is_distributed
from gpm_fast._memory.format import State, check_header, from_dict

FilePath = str | os.PathLike[str]
CHECKPOINT_FILE = "gpm_memory.safetensors"  # This is its name in a checkpoint's folder.
_TENSOR_KEYS = ("bases", "tensors")


def write(path: FilePath, data: dict[str, Any]) -> None:
    """Replace the old file only by a whole new one that has reached the disk."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir() or target.is_dir():
        cause = "it is a folder" if target.is_dir() else f"there is no folder {target.parent}"
        raise OSError(f"cannot save to {path}: {cause}")
    description = {k: v for k, v in data.items() if k not in ("format", "version", *_TENSOR_KEYS)}
    tensors, text = data["bases"] | data["tensors"], json.dumps(description)
    metadata = {"format": data["format"], "version": str(data["version"]), "memory": text}
    metadata["checksum"] = _checksum(text, tensors)
    draft = target.with_name(f".{uuid4().hex}.draft")
    try:
        draft.touch()
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        save_file(tensors, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except (SafetensorError, OSError) as error:
        raise OSError(f"cannot save to {path}, which is as it was: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_once(
    path: FilePath, identity: Callable[[], str], data: Callable[[], dict[str, Any]]
) -> None:
    """Let the first of the processes that save one memory to one file write, and the rest wait."""
    if not is_distributed():
        return write(path, data())
    target = Path(path).expanduser().resolve()

    def write_and_stamp() -> str:
        write(path, data())
        return _stamp(target)

    stamp = first_come(f"file/{target} {identity()}", write_and_stamp)
    if not stamp or stamp != _stamp(target):  # it failed there, or that was another disk or time
        write(path, data())
    return None


def _stamp(path: Path) -> str:
    with suppress(OSError):
        status = path.stat()
        return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"
    return ""


def read(path: FilePath) -> State:
    """Read a memory file, or the one in a checkpoint's folder."""
    target = Path(path).expanduser()
    if target.is_dir():
        path = target = target / CHECKPOINT_FILE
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
    except (
        SafetensorError,
        RuntimeError,
        OverflowError,
        TypeError,
    ) as error:  # torch refuses vast shapes.
        raise ValueError(f"{path} is cut short, or is no safetensors file ({error})") from error
    try:
        description = dict(json.loads(metadata["memory"]))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its description cannot be read") from error
    state = from_dict(str(path), description | head | dict.fromkeys(_TENSOR_KEYS, tensors))
    # It comes last, since the checks above can say what is damaged.
    has_checksum = head["version"] != 1 or "checksum" in metadata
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
