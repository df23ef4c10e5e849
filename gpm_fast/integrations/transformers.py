"""GPM for Hugging Face: a callback for the `Trainer`, and text to record."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gpm_fast._memory import file
from gpm_fast._model.modes import evaluating
from gpm_fast._recording.batches import call_model
from gpm_fast._training.gpm import GPM
from gpm_fast._warnings import CoverageWarning, warn
from gpm_fast.integrations._generation import generated_batches
from gpm_fast.integrations._protected_text import protected_batches
from gpm_fast.integrations._text import DEFAULT_TOKENS, check_counts, text_batches
from gpm_fast.integrations._training_data import training_batches
from gpm_fast.integrations._uploads import keep_private, set_aside, warn_of_uploads

__all__ = ["GPMCallback", "generated_batches", "text_batches"]


class GPMCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches `gpm` to the Trainer's optimiser, and keeps its memory in each checkpoint.

    Callbacks are not told where training resumes from. If that is not the checkpoint of the same
    step in `output_dir`, give its folder, or the memory file, as `resume_from`.

    If the memory is empty, `protect` is recorded before the first step: at most `tokens` tokens of
    data as `text_batches` takes it, or with `True` of the model's own text.

    With `record=True`, about `tokens` tokens of the training data are recorded when training ends,
    and the memory is saved in `output_dir`.
    """

    def __init__(
        self,
        gpm: GPM,
        resume_from: str | os.PathLike[str] | None = None,
        *,
        protect: Any = None,
        record: bool = False,
        tokens: int | None = DEFAULT_TOKENS,
    ) -> None:
        if not isinstance(gpm, GPM):
            raise TypeError(f"gpm is a {type(gpm).__name__}; expected a gpm_fast.GPM")
        if tokens is not None:
            check_counts(tokens=tokens)
        self._gpm = gpm
        self._protect = None if protect is False else protect
        self._record = record
        self._tokens = tokens
        self._resume_from = resume_from
        self._saved_step: int | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._saved_step = None
        if self._resume_from is not None:
            self._gpm.load(self._resume_from)
            self._resume_from = None  # a later task must not go back to it
        elif state.global_step:
            if (path := file.located(folder := _folder(args, state))).is_file():
                # A task's checkpoints are older than its recording.
                if file.read(path).memory.recordings >= self._recordings:
                    self._gpm.load(path)
            elif not self._recordings:
                raise FileNotFoundError(
                    f"training resumes at step {state.global_step}, but there is no "
                    f"{folder / file.CHECKPOINT_FILE}, so nothing would be protected; pass "
                    "resume_from=, or call gpm.load() first"
                )
        self._gpm.attach(kwargs["optimizer"])
        if args.push_to_hub:
            self.on_push_begin(args, state, control)
        if self._recordings:
            return
        if self._protect is None:
            warn(
                CoverageWarning,
                "GPMCallback has an empty memory, so this run protects nothing; give it "
                "protect=data, or protect=True to record generated_batches(), or call gpm.load()",
            )
            return
        self._record_first(args, kwargs["model"], kwargs["processing_class"])
        self._gpm.attach(kwargs["optimizer"])  # This prepares adapters, and warns in time.

    def _record_first(self, args: TrainingArguments, model: Any, tokenizer: Any) -> None:
        source = getattr(model, "name_or_path", None)
        if source and os.path.isdir(source) and file.located(source).is_file():
            warn(
                CoverageWarning,
                f"the model comes from {source}, whose memory was not loaded, so its earlier tasks "
                "are not protected; call gpm.load() on that folder first",
            )
        text = (self._protect, model, tokenizer, self._tokens)
        batches, first_new_token = protected_batches(*text, args, self._gpm._processes)
        self._consolidate(batches, model, args)
        if first_new_token is not None:
            self._gpm._count_as_added(model.get_input_embeddings().weight, first_new_token)

    def _consolidate(self, batches: Iterable[Any], model: Any, args: TrainingArguments) -> None:
        """Record through the Trainer's model if that wraps GPM's, since FSDP2's root must run."""
        inner = self._gpm._model
        is_wrapper = model is not inner and inner in model.modules()
        forward = partial(call_model, model) if is_wrapper else None
        with evaluating(model):
            self._gpm.consolidate(batches, forward=forward, progress=not args.disable_tqdm)

    def on_push_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.should_save:
            keep_private(args)
            warn_of_uploads(args)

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
        path = _folder(args, state) / file.CHECKPOINT_FILE
        is_new, is_empty = self._saved_step != state.global_step, not self._recordings
        if args.should_save and (is_new or not path.exists()):
            path.parent.mkdir(parents=True, exist_ok=True)
            # A memory that is here belongs to the checkpoint that this one replaces.
            path.with_name(file.FORMER_FILE).unlink(missing_ok=True)
            if is_empty:
                path.unlink(missing_ok=True)
            self._gpm.save(path)
        if is_new:  # All processes take part, which `save` cannot ask of them.
            self._saved_step = state.global_step
            self._verify()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._record:
            self._verify()
            return
        loader, model, processes = kwargs["train_dataloader"], kwargs["model"], self._gpm._processes
        with torch.random.fork_rng(devices=[]):  # A loader draws its order from the global one.
            batches = training_batches(
                loader, model, self._tokens, args.train_batch_size, processes
            )
            self._consolidate(batches, model, args)
        if args.should_save:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            keep_private(args)
            path = Path(args.output_dir, file.CHECKPOINT_FILE)
            # This memory does not go on from one that has as many recordings.
            if (
                file.stored_directions(path)
                and self._recordings <= file.read(path).memory.recordings
            ):
                set_aside(path)
            self._gpm.save(path)

    @property
    def _recordings(self) -> int:
        return self._gpm._memory.recordings

    def _verify(self) -> None:
        if self._recordings:  # An empty memory has had its warning.
            self._gpm.verify()


def _folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")
