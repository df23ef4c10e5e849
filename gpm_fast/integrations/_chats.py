"""Renders a chat through the tokenizer's template, and finds the text that the result lacks."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeGuard

Message = Mapping[str, Any]
Chat = list[Message]

_SHAREGPT_ROLES = {"human": "user", "observation": "tool"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "function_call"), "assistant"
)
_REASONING = ("reasoning_content", "reasoning", "thinking")
_TEXT_KEYS = ("content", "refusal", "tool_calls", "function_call", *_REASONING)
_MEDIA = ("image", "audio", "video")
# Templates act on markup such as <think> and /no_think, and need not copy it.
_MARKUP = re.compile(r"</?\w+>|(?<!\S)/(no_)?think\b")
_ESCAPES = re.compile(r"(\\+u[0-9a-f]{4})+")


def is_chat(value: Any) -> TypeGuard[Chat]:
    return isinstance(value, list | tuple) and bool(value) and is_message(value[0])


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or {"from", "value"} <= value.keys())


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def messages_in(chat: Any) -> Chat:
    """Return a chat's messages with a role and content each, also if it is ShareGPT's."""
    if not is_chat(chat) or not all(map(is_message, chat)):
        raise TypeError(f"a chat is {chat!r:.120}; expected a list of dicts with role and content")
    return list(map(_message, chat))


def rendered(
    tokenizer: Any, chat: Chat, row: Mapping[str, Any], *, ask: bool = False
) -> tuple[str, list[str]]:
    """Return the text, and the names of what it lacks. With `ask`, it ends where an answer begins.

    Templates differ in the form of content and of tool calls that they take, so the chat is tried
    as given, and then in each equivalent form until nothing is missing.
    """
    if not has_template(tokenizer):
        raise ValueError(
            "the data has chats, but the tokenizer has no chat template; set "
            "tokenizer.chat_template, or pass plain text"
        )
    tools = _tools(row)
    options = {"tools": tools or None, "tokenize": False, "add_generation_prompt": ask}
    options |= from_json(row.get("chat_template_kwargs") or {})
    media = [f"an input of type {part['type']}" for m in chat for part in _parts(m, media=True)]
    chat = [{**m, "content": _parts(m)} if _is_typed(m.get("content")) else m for m in chat]
    wanted = [(f"the {m['role']}'s {k}", _strings(m.get(k))) for m in chat for k in _TEXT_KEYS]
    names = [tool.get("function", tool).get("name") for tool in tools if isinstance(tool, dict)]
    wanted.append(("the tools", _strings(names)))
    render = partial(tokenizer.apply_chat_template, **options)
    results, errors = list[tuple[str, list[tuple[float, str]]]](), list[Exception]()
    for form in _equivalent_forms(chat):
        try:
            text = str(render(form))
        except Exception as error:
            errors.append(error)
            continue
        # A template that expects a string may print the list of parts itself.
        if not any(_is_typed(m.get("content")) and str(m["content"]) in text for m in form):
            results.append((text, lost := _unread_turns(render, form) + _missing(wanted, text)))
            if not lost:
                break
    if not results:
        roles = ", ".join(str(message["role"]) for message in chat)
        raise ValueError(f"the chat template refuses this chat ({roles:.120}): {errors[0]}")
    text, lost = min(results, key=lambda result: sum(share for share, _ in result[1]))
    return text, media + [name for _, name in lost]


def _tools(row: Mapping[str, Any]) -> list[Any]:
    tools = from_json(row.get("tools")) or []
    if not isinstance(tools, list | tuple):
        raise TypeError(f"tools is {tools!r:.120}; expected a list of functions' schemas")
    is_sharegpt = row.get("conversations") is not None  # Its schemas lack the outer dict.
    return [_function(own) if is_sharegpt and "function" not in own else own for own in tools]


def _function(own: Any) -> dict[str, Any]:
    return {"type": "function", "function": own}


def _equivalent_forms(chat: Chat) -> Iterator[Chat]:
    seen: list[Chat] = []
    for calls in (_as_given, _parsed_calls, _written_calls):
        for content in (_as_given, _joined, _typed):
            if (form := [content(calls(message)) for message in chat]) not in seen:
                seen.append(form)
                yield form


def _message(message: Message) -> Message:
    if "role" not in message or (message["role"] is None and "from" in message):
        source, value = message["from"], message["value"]
        own = {"role": _SHAREGPT_ROLES.get(source, source), "content": value}
        calls = from_json(value) if source == "function_call" else None
        if not isinstance(calls, list | dict):
            return own
        typed = list(map(_function, calls if isinstance(calls, list) else [calls]))
        return own | {"content": "", "tool_calls": typed, "calls_as_written": value}
    if not message.keys() & _TEXT_KEYS:
        raise TypeError(f"a message has the keys {list(message)}; expected role and content")
    # Templates ask whether a key is there, so a dataset's None must not stand in for it.
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def from_json(value: Any) -> Any:
    """Return the list or dict that a string spells in JSON, as tables store them; or the value."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _is_typed(content: Any) -> bool:
    return isinstance(content, list) and all(type(p) is dict and "type" in p for p in content)


def _parts(message: Message, *, media: bool = False) -> list[dict[str, Any]]:
    parts = message["content"] if _is_typed(message.get("content")) else []
    return [part for part in parts if any(kind in part["type"] for kind in _MEDIA) == media]


def _as_given(message: Message) -> Message:
    return message


def _joined(message: Message) -> Message:
    content = message.get("content")
    if content is None or _is_typed(content):
        content = "".join(part.get("text") or "" for part in _parts(message))
    if not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return {**message, "content": content}


def _typed(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": _joined(message)["content"]}]}


def _parsed_calls(message: Message) -> Message:
    """Return the message with its calls' arguments as dicts, where OpenAI's format has JSON."""

    def parsed(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        return {k: from_json(v) if k == "arguments" else parsed(v) for k, v in value.items()}

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(parsed, calls))} if calls else message


def _written_calls(message: Message) -> Message:
    """Return ShareGPT's call as the plain answer that it also is, for a template without tools."""
    text = message.get("calls_as_written")
    return {"role": message["role"], "content": text} if text else message


def _strings(value: Any) -> list[str]:
    """Return the text in a value. Types and ids are the format's, and need not be shown."""
    if isinstance(value, Mapping):
        own = ((k, v) for k, v in value.items() if not re.fullmatch(r"type|(\w+_)?id", str(k)))
        value = [from_json(v) if k == "arguments" else v for k, v in own]
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def _unread_turns(render: Callable[[Chat], str], chat: Chat) -> list[tuple[float, str]]:
    """Return the turns whose content has no effect. Its words may be there by chance."""
    marks = {at: f"gpm{at}mark" for at, m in enumerate(chat) if _words(_joined(m)["content"])}
    marked = list(chat)
    for at, mark in marks.items():
        own = {**chat[at], "content": mark}
        marked[at] = _typed(own) if _is_typed(chat[at]["content"]) else own
    with suppress(Exception):  # A template may insist on the content's own form.
        text = render(marked)
        return [(1, f"the {chat[at]['role']}'s content") for at in marks if marks[at] not in text]
    return []


def _words(text: str) -> list[str]:
    text = _MARKUP.sub(" ", text)
    return re.findall(r"\w+", text) or text.split()


def _missing(wanted: list[tuple[str, list[str]]], text: str) -> list[tuple[float, str]]:
    """Return the share of each named text that the rendering lacks, the largest first.

    Words are compared, since templates trim, split and escape what they keep.
    """
    words = [(name, [word for own in texts for word in _words(own)]) for name, texts in wanted]
    needed = Counter(word for _, own in words for word in own)
    # A word that seems missing may be joined to the template's own text, or have JSON's escapes.
    plain = _ESCAPES.sub(lambda own: json.loads(re.sub(r"\\+", r"\\", f'"{own[0]}"')), text)
    found = {w: max(text.count(w), plain.count(w)) for w in needed - Counter(_words(text))}
    lost = {word: max(0, 1 - count / needed[word]) for word, count in found.items()}
    shares = [(sum(lost.get(w, 0) for w in own) / len(own), name) for name, own in words if own]
    return sorted((own for own in shares if own[0]), reverse=True)
