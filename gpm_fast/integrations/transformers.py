"""GPM for the Hugging Face `Trainer`."""

import os
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gpm_fast._training import file
from gpm_fast._training.gpm import GPM

__all__ = ["GPMCallback"]

_FILE_NAME = "gpm_memory.safetensors"


class GPMCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches `gpm` to the Trainer's optimiser, and keeps its memory in each checkpoint.

    Callbacks are not told where training resumes from. If that is not the checkpoint of the same
    step in `output_dir`, give its folder, or the memory file, as `resume_from`.
    """

    def __init__(self, gpm: GPM, resume_from: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(gpm, GPM):
            raise TypeError(f"gpm is a {type(gpm).__name__}; expected a gpm_fast.GPM")
        self._gpm = gpm
        self._resume_from = resume_from
        self._saved_step: int | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._saved_step = None
        if self._resume_from is not None:
            path = Path(self._resume_from)
            self._gpm.load(path / _FILE_NAME if path.is_dir() else path)
            self._resume_from = None  # a later task must not go back to it
        elif state.global_step:
            if (path := _path(args, state)).exists():
                # A task's checkpoints are older than its recording.
                if file.read(path).recordings >= self._gpm.report().recordings:
                    self._gpm.load(path)
            elif not self._gpm.report().recordings:
                raise FileNotFoundError(
                    f"training resumes at step {state.global_step}, but there is no {path}, so "
                    "nothing would be protected; pass resume_from=, or call gpm.load() first"
                )
        self._gpm.attach(kwargs["optimizer"])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # By `on_save` the Trainer may have deleted the only other checkpoint.
        if control.should_save:
            self.on_save(args, state, control)

    on_epoch_end = on_step_end

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        path = _path(args, state)
        if args.should_save and not (self._saved_step == state.global_step and path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._gpm.save(path)
            self._saved_step = state.global_step


def _path(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}", _FILE_NAME)
