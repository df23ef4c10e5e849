"""GPM for Hugging Face: a callback for the `Trainer`, and text to record."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from gpm_fast._bases.privacy import Privacy
from gpm_fast._bases.settings import check_count
from gpm_fast._distributed.group import Processes
from gpm_fast._memory import file
from gpm_fast._recording.batches import Forward, call_model
from gpm_fast._recording.hooks import evaluating
from gpm_fast._recording.rehearsal import leaving_no_trace
from gpm_fast._training.gpm import GPM
from gpm_fast._warnings import CoverageWarning, PrivacyWarning, some, warn
from gpm_fast.integrations._generation import GENERATED_TOKENS, TextSampler, generated_batches
from gpm_fast.integrations._text import (
    DEFAULT_TOKENS,
    Batch,
    first_pieces,
    padded_batches,
    text_batches,
)
from gpm_fast.integrations._tokens import Tokens, bare, unpacked
from gpm_fast.integrations._trainer_data import TrainerData, own_part

__all__ = ["GPMCallback", "generated_batches", "text_batches"]

_NOT_UPLOADED = ("_", "checkpoint-")  # The Trainer uploads no path that starts with these.


class GPMCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches `gpm` to the Trainer's optimiser, and keeps its memory in each checkpoint.

    Callbacks are not told where training resumes from. If that is not the checkpoint of the same
    step in `output_dir`, give its folder, or the memory file, as `resume_from`.

    If the memory is empty, `protect` is recorded before the first step: at most `tokens` tokens of
    data as `text_batches` takes it, or with `True` of the model's own text.

    With `record=True`, about `tokens` tokens of the training data are recorded when training ends,
    and the memory is saved in `output_dir`. A trial before the first step checks that it can be.

    With `epsilon` and `delta`, the training data and any data given as `protect` are recorded with
    differential privacy for each example. All examples are then read, whatever `tokens` says.
    """

    def __init__(
        self,
        gpm: GPM,
        resume_from: str | os.PathLike[str] | None = None,
        *,
        protect: Any = None,
        record: bool = False,
        tokens: int | None = DEFAULT_TOKENS,
        epsilon: float | None = None,
        delta: float | None = None,
    ) -> None:
        if not isinstance(gpm, GPM):
            raise TypeError(f"gpm is a {type(gpm).__name__}; expected a gpm_fast.GPM")
        if tokens is not None:
            check_count(tokens, "tokens", least=1)
        self._gpm = gpm
        self._protect = None if protect is False else protect
        self._privacy = Privacy.of(epsilon, delta)
        if self._privacy and not record and (self._protect is None or self._protect is True):
            raise ValueError(
                "epsilon applies only to data that the callback records, and not to training; give "
                "record=True, or data as protect"
            )
        self._record = record
        self._tokens = tokens
        self._resume_from = resume_from
        self._saved_step: int | None = None
        self._data: TrainerData | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._saved_step = None
        if self._resume_from is not None:
            self._gpm.load(self._resume_from)
            self._resume_from = None  # A later task must not go back to it.
        elif state.global_step:
            if (path := file.located(folder := _checkpoint_folder(args, state))).is_file():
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
        if self._record:  # A refusal after the last step would waste the run.
            self._gpm._protected.processes.each(partial(_check_output, args))
            self._data = self._training_data(args, kwargs)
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
        self._record_protected_text(args, kwargs["model"], kwargs["processing_class"])
        self._gpm.attach(kwargs["optimizer"])  # This prepares adapters, and warns in time.

    def _training_data(self, args: TrainingArguments, parts: dict[str, Any]) -> TrainerData:
        own = (parts["train_dataloader"], parts["model"], parts.get("processing_class"), args)
        return TrainerData(*own, self._gpm._protected.processes, self._tokens, bool(self._privacy))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if data := self._data:
            drawn = data.see_step()
            if not data.is_tried:
                self._rehearse(data, drawn, kwargs["model"], not args.disable_tqdm)

    def _rehearse(self, data: TrainerData, drawn: list[Any], model: Any, progress: bool) -> None:
        """Raise now what the recording at the end would raise, and leave the run as it was."""
        progress = progress and bool(self._privacy)
        try:
            with leaving_no_trace(model), evaluating(model):
                if (batches := data.trial_batches(drawn)) is not None:
                    self._gpm._rehearse(batches, self._forward(model), self._privacy, progress)
        except (MemoryError, torch.OutOfMemoryError, Warning):  # The Trainer may retry the second.
            raise
        except Exception as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(
                f"record=True would fail after training, so no step was taken. A trial on the "
                f"Trainer's data gave {type(error).__name__}: {error}. To record by hand, leave it "
                "out, and call gpm.consolidate(batches, forward=...) and gpm.save after training"
            ) from error

    def _forward(self, model: Any) -> Forward | None:
        """Return a call of the Trainer's model if that wraps GPM's, since FSDP2's root must run."""
        inner = self._gpm._protected.model
        is_wrapper = model is not inner and inner in model.modules()
        return partial(call_model, model) if is_wrapper else None

    def _record_protected_text(self, args: TrainingArguments, model: Any, tokenizer: Any) -> None:
        source = getattr(model, "name_or_path", None)
        if source and os.path.isdir(source) and file.located(source).is_file():
            warn(
                CoverageWarning,
                f"the model comes from {source}, whose memory was not loaded, so its earlier tasks "
                "are not protected; call gpm.load() on that folder first",
            )
        privacy = None if self._protect is True else self._privacy  # That text is the model's own.
        text, processes = (
            (self._protect, model, tokenizer, self._tokens),
            self._gpm._protected.processes,
        )
        batches, first_new_token = _protected_batches(*text, args, processes, bool(privacy))
        self._consolidate(batches, model, args, privacy)
        if first_new_token is not None:
            table = model.get_input_embeddings().weight
            self._gpm._step.update(self._gpm._protected.with_added_rows(table, first_new_token))

    def _consolidate(
        self, batches: Iterable[Any], model: Any, args: TrainingArguments, privacy: Privacy | None
    ) -> None:
        epsilon, delta = privacy or (None, None)
        with evaluating(model):
            self._gpm.consolidate(
                batches,
                epsilon=epsilon,
                delta=delta,
                forward=self._forward(model),
                progress=not args.disable_tqdm,
            )

    def on_push_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if args.should_save:
            _rename_former_file(args)
            _warn_of_uploads(args)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # By `on_save` the Trainer may have deleted the only other checkpoint.
        if control.should_save:
            self.on_save(args, state, control)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._data:
            self._data.end_epoch()
        self.on_step_end(args, state, control)

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        path = _checkpoint_folder(args, state) / file.CHECKPOINT_FILE
        is_new, is_empty = self._saved_step != state.global_step, not self._recordings
        self._gpm._step.settle()  # All processes are here, which `save` cannot know.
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
        self._gpm._step.settle()
        if not self._record:
            self._verify()
            return
        data, self._data = self._data or self._training_data(args, kwargs), None
        with torch.random.fork_rng(devices=[]):  # A loader draws its order from the global one.
            self._consolidate(data.batches(), kwargs["model"], args, self._privacy)
        if args.should_save:
            Path(args.output_dir).mkdir(parents=True, exist_ok=True)
            _rename_former_file(args)
            path = Path(args.output_dir, file.CHECKPOINT_FILE)
            # A file with as many recordings is from another run, so it must not be overwritten.
            if (
                file.stored_directions(path)
                and self._recordings <= file.read(path).memory.recordings
            ):
                _set_aside(path)
            self._gpm.save(path)

    @property
    def _recordings(self) -> int:
        return self._gpm._protected.memory.recordings

    def _verify(self) -> None:
        if self._recordings:  # An empty memory has had its warning.
            self._gpm.verify()


def _checkpoint_folder(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir, f"checkpoint-{state.global_step}")


def _protected_batches(
    protect: Any,
    model: Any,
    tokenizer: Any,
    tokens: int | None,
    args: Any,
    processes: Processes,
    is_private: bool,
) -> tuple[list[Batch], int | None]:
    """Return this process's share of the text, and the first new token. `args` are the Trainer's.

    All processes make the same text and then split it, since a sharded model needs them all.
    """
    if tokenizer is None:
        raise ValueError("protect= needs a tokenizer; give it to the Trainer as processing_class")
    progress, part = not args.disable_tqdm, own_part(model, args, processes)
    if is_private:  # The first new token is stored, so the data must not decide it.
        own = first_pieces(tokenizer, protect)[part]
        return padded_batches(own, None), _first_new_token(bare(tokenizer), [])
    if protect is True:
        count = min(tokens or GENERATED_TOKENS, GENERATED_TOKENS)
        batches = TextSampler(model, tokenizer, processes).batches(None, count, progress=progress)
    else:
        batches = text_batches(tokenizer, protect, tokens=tokens, progress=progress)
    sequences = [sequence for batch in batches for sequence in unpacked(batch)]
    known = [] if protect is True else sequences
    return padded_batches(sequences[part], None), _first_new_token(bare(tokenizer), known)


def _first_new_token(tokenizer: Any, known: list[Tokens]) -> int | None:
    """Return the first id that was added since the tokenizer was loaded, past all that is known."""
    if (loaded := tokenizer.init_kwargs.get("added_tokens_decoder")) is None:
        return None
    last = max(tokenizer.vocab_size - 1, *map(int, loaded), *map(max, known), -1)
    return min((token for token in tokenizer.added_tokens_decoder if token > last), default=None)


def _check_output(args: TrainingArguments) -> None:
    """Refuse a folder in which the memory could not be saved."""
    if args.should_save:
        (folder := Path(args.output_dir)).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
        if (path := folder / file.CHECKPOINT_FILE).exists() and path.stat().st_size:
            file.read(path)


def _set_aside(path: Path) -> None:
    """Rename a memory file so that neither `load` nor an upload finds it."""
    path.replace(path.with_name(f"_{path.stat().st_mtime_ns}{file.CHECKPOINT_FILE}"))


def _rename_former_file(args: TrainingArguments) -> None:
    """Rename a memory in `output_dir` that has the former name, which the Trainer uploads."""
    folder = Path(args.output_dir)
    own, former = folder / file.CHECKPOINT_FILE, folder / file.FORMER_FILE
    if not former.is_file() or file.stored_directions(former) is None:
        return
    if own.exists():
        _set_aside(own if file.located(folder) == former else former)
    if former.exists():
        former.chmod(0o600)
        former.replace(own)


def _reveals_data(path: Path) -> bool:
    """Return whether this is a memory with directions, and with a recording that is not private."""
    if not file.stored_directions(path):
        return False
    try:
        memory = file.read(path).memory
    except ValueError:  # A damaged file may still be read by other means.
        return True
    return sum(not own.is_weak for own in memory.privacy.values()) < memory.recordings


def _warn_of_uploads(args: TrainingArguments) -> None:
    """Warn if the Trainer will upload a memory, since that reveals the recorded data."""
    folder = Path(args.output_dir)
    paths = (path for path in folder.rglob("*") if path.is_file())
    names = (str(path.relative_to(folder)) for path in paths)
    uploaded = (name for name in names if not name.startswith(_NOT_UPLOADED))
    exposed = [name for name in uploaded if _reveals_data(folder / name)]
    advice = 'move it, or begin its path with "_"'
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        exposed = ["each checkpoint"]
        advice = 'use hub_strategy="every_save", or a private repository'
    if exposed:
        warn(
            PrivacyWarning,
            f"{some(exposed)}: the Trainer uploads this, with a memory from which the recorded "
            f"data's tokens can be read; {advice}",
        )
