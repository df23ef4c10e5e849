"""A tokenizer of numbered words for the tiny models, and data for it."""

import transformers as hf
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE, WordLevel

from support.models import WORDS

PAD, BOS, EOS, USER, ASSISTANT = range(5)
TEMPLATE = (
    "<s> {% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def tokenizer(*, closes=False, **options):
    """The word "7" is token 7. A text gets <s> before it, and with `closes` </s> after it."""
    names = ["<pad>", "<s>", "</s>", "user", "assistant", *map(str, range(5, WORDS))]
    words = Tokenizer(WordLevel({name: n for n, name in enumerate(names)}, "5"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(
        single="<s> $A" + " </s>" * closes, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    defaults = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, **defaults | {"chat_template": TEMPLATE} | options
    )


def byte_tokenizer(template=TEMPLATE):
    """Each byte is a token, so that what was recorded can be read back."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = Tokenizer(BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = decoders.ByteLevel()
    ends = {"bos_token": "<s>", "eos_token": "</s>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=own, chat_template=template, **ends)


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def sequences(batches):
    """The batches' tokens without their padding, sorted."""
    rows = (row for b in batches for row in zip(b["input_ids"], b["attention_mask"], strict=True))
    return sorted(ids[mask.bool()].tolist() for ids, mask in rows)
