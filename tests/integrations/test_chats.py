"""Under real chat templates, a chat's text is recorded, or a message says that it is not."""

import json
import warnings
from pathlib import Path

import pytest
import trl
from support import text
from support.text import chat, sequences

from gpm_fast import CoverageWarning
from gpm_fast.integrations.transformers import text_batches

pytestmark = pytest.mark.host

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
FAMILIES = {path.stem.split("_")[0]: path.stem for path in sorted(TEMPLATES.glob("*.jinja"))}
PLACE = {"type": "object", "properties": {"place": {"type": "string", "description": "Where"}}}
TOOL = {"name": "tides", "description": "Heights of water", "parameters": PLACE}
CALL = {"name": "tides", "arguments": {"place": "Dover"}}
TURNS = {
    "human": "Pier?",
    "function_call": json.dumps(CALL),
    "observation": "3.1 m",
    "gpt": "High.",
}
SHAREGPT = {"conversations": [{"from": who, "value": said} for who, said in TURNS.items()]}
ODD = ' Héllo "there"\n\n<b>x</b> 你好 '


def typed(*texts):
    return [{"type": "text", "text": own} for own in texts]


def with_call(call, content=""):
    calls = [{"id": "abcdefghi", "type": "function", "function": call}]
    return [
        {"role": "user", "content": "Pier?"},
        {"role": "assistant", "content": content, "tool_calls": calls},
        {"role": "tool", "content": "3.1 m", "tool_call_id": "abcdefghi"},
        {"role": "assistant", "content": "High."},
    ]


ROWS = [
    ({"messages": [*chat(ODD, "4"), *chat("Sure?", "🙂")]}, ["Héllo", "你好", "Sure?", "🙂"]),
    (
        {"messages": chat(typed("A fruit?"), typed("Quince", " or pear"))},
        ["fruit", "Quince", "pear"],
    ),
    ({"system": "Be terse", "messages": chat("Pier?", "High.")}, ["Be terse", "Pier?"]),
    (SHAREGPT | {"tools": json.dumps([TOOL])}, ["Dover", "3.1 m", "Heights of water"]),
    (
        {"messages": with_call(CALL | {"arguments": json.dumps(CALL["arguments"])}, None)},
        ["Dover", "3.1 m"],
    ),
]


def tokenizer(name):
    return text.byte_tokenizer((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))


def recorded(letters, row):
    [tokens] = sequences(text_batches(letters, [row], max_length=9999, progress=False))
    return letters.decode(tokens)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3"])
def test_other_formats_render_as_the_chat_that_they_stand_for(name):
    letters, system = tokenizer(name), [{"role": "system", "content": "Be terse"}]
    tools = [{"type": "function", "function": TOOL}]
    row = SHAREGPT | {"system": "Be terse", "tools": json.dumps([TOOL])}
    expected = letters.apply_chat_template(system + with_call(CALL), tools, tokenize=False)
    assert recorded(letters, row) == expected
    expected = letters.apply_chat_template(chat("A fruit?", "Quince or pear"), tokenize=False)
    assert recorded(letters, ROWS[1][0]) == expected


def test_arguments_with_jsons_escapes_are_not_lost():
    call = CALL | {"arguments": json.dumps({"place": "Zürich 你好"})}
    assert "u00fcrich" in recorded(tokenizer("deepseekv3"), with_call(call))


def test_a_template_without_tools_takes_sharegpts_call_as_an_answer():
    assert f"assistant\n{json.dumps(CALL)}<" in recorded(tokenizer("smollm2"), SHAREGPT)


@pytest.mark.parametrize("name", FAMILIES.values())
def test_a_loss_is_named_and_nothing_else_is(name):
    letters = tokenizer(name)
    for row, wanted in ROWS:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always", CoverageWarning)
            try:
                found, refusal = recorded(letters, row), ""
            except ValueError as error:
                found, refusal = "", str(error)
        if refusal:
            assert refusal.startswith("data[0]: the chat template refuses")
            assert row not in (ROWS[0][0], ROWS[1][0])
        else:
            assert bool(seen) == any(own not in found for own in wanted), wanted
            assert "'type': 'text'" not in found


@pytest.mark.parametrize(
    ("messages", "lost"),
    [
        ([*chat("Pier?", "High."), {"role": "critic", "content": "High."}], "critic's content"),
        ([*chat("Pier?", "High."), {"role": "critic", "content": "use"}], "critic's content"),
        ([*chat("Pier?", "<think>Moon</think>High."), *chat("Why?", "So.")], "assistant's content"),
        (chat([{"type": "image"}, *typed("What is it?")], "A pier."), "an input of type image"),
        ([chat("Pier?", "")[0], {"role": "assistant", "refusal": "Never."}], "assistant's refusal"),
    ],
)
def test_one_warning_names_the_rows_and_what_they_lose(messages, lost):
    rows = iter([chat("Pier?", "<think>Moon</think>High."), *[messages] * 5])
    with pytest.warns(CoverageWarning, match=rf"^data\[1\], .* and 2 more: .*{lost}") as seen:
        text_batches(tokenizer("qwen3"), rows)
    assert len(seen) == 1


def test_a_templates_refusal_names_the_row_and_its_roles():
    with pytest.raises(ValueError, match=r"data\[0\]: .*\(system, user, assistant\): System role"):
        recorded(tokenizer("gemma"), ROWS[2][0])
