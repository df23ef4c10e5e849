"""Keeps the memory, which reveals the recorded data, out of what the Trainer uploads."""

from pathlib import Path
from typing import Any

from gpm_fast._memory import file
from gpm_fast._warnings import PrivacyWarning, some, warn

_LEFT_OUT = ("_", "checkpoint-")  # The Trainer uploads no path that starts with these.


def set_aside(path: Path) -> None:
    """Give a memory a name that neither `load` nor an upload takes."""
    path.replace(path.with_name(f"_{path.stat().st_mtime_ns}{file.CHECKPOINT_FILE}"))


def keep_private(args: Any) -> None:
    """Rename a memory under its former name in `output_dir`. `args` are the Trainer's."""
    folder = Path(args.output_dir)
    own, former = folder / file.CHECKPOINT_FILE, folder / file.FORMER_FILE
    if not former.is_file() or file.stored_directions(former) is None:
        return
    if own.exists():
        set_aside(own if file.located(folder) == former else former)
    if former.exists():
        former.chmod(0o600)
        former.replace(own)


def warn_of_uploads(args: Any) -> None:
    """Warn of memories that the user's own choices expose."""
    folder = Path(args.output_dir)
    paths = (path for path in folder.rglob("*") if path.is_file())
    names = (str(path.relative_to(folder)) for path in paths)
    uploaded = (name for name in names if not name.startswith(_LEFT_OUT))
    exposed = [name for name in uploaded if file.stored_directions(folder / name)]
    cure = 'move it, or begin its path with "_"'
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        exposed, cure = (
            ["each checkpoint"],
            'use hub_strategy="every_save", or a private repository',
        )
    if exposed:
        warn(
            PrivacyWarning,
            f"{some(exposed)}: the Trainer uploads this, with a memory from which the recorded "
            f"data's tokens can be read; {cure}",
        )
