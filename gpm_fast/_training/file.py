"""The memory file: safetensors, with the description as JSON in its metadata."""

import json
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from gpm_fast._peers import first_come, is_distributed
from gpm_fast._training.state import State, check_header, from_dict

FilePath = str | os.PathLike[str]


def write(path: FilePath, data: dict[str, Any]) -> None:
    """The old file is replaced only by a whole new one that has reached the disk."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir() or target.is_dir():
        cause = "it is a folder" if target.is_dir() else f"there is no folder {target.parent}"
        raise OSError(f"cannot save to {path}: {cause}")
    description = {k: v for k, v in data.items() if k not in ("format", "version", "bases")}
    metadata = {"format": data["format"], "version": str(data["version"])}
    draft = target.with_name(f".{uuid4().hex}.draft")
    try:
        draft.touch()
        mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
        save_file(data["bases"], draft, metadata | {"memory": json.dumps(description)})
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
    """Of the ranks that save the same memory to one file, the first writes and the rest wait."""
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
    target = Path(path).expanduser()
    target.open("rb").close()  # the usual errors for a missing file or a folder
    try:
        with safe_open(target, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("version", "")
            head = {
                "format": metadata.get("format"),
                "version": int(version) if version.isdecimal() else version,
            }
            check_header(str(path), *head.values())  # before the tensors of a whole model are read
            bases = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is no safetensors file ({error})") from error
    try:
        description = dict(json.loads(metadata["memory"]))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: its description cannot be read") from error
    return from_dict(str(path), description | head | {"bases": bases})
