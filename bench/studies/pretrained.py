"""A Hugging Face model and its tokenizer."""

from typing import Any

import torch
from transformers import AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from studies.inputs import InputError


def load_pretrained(kind: Any, name: str) -> tuple[Any, Any]:
    disable_progress_bar()
    try:
        return kind.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"cannot load the model {name}: {cause}") from error
