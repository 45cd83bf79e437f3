"""Replies in which a model slips, each with what it plainly means. The prompt has opened the thinking."""

from tests.support.talking import xml

_READ, _NOTES = xml("read", path="notes.txt", lines=40), [("read", {"path": "notes.txt", "lines": 40})]
_JSON = '{"name": "read", "arguments": {"path": "notes.txt", "lines": 40}}'
_STEPS = [{"what": "sweep", "done": False}, {"what": "it's", "done": None}]
_POM = "<a>\n  <parameter>\n  </parameter>\n</function>\n</parameter>\n<think>b</think> <tool_call> c\n"


def _answer(text, calls=_NOTES, content=""):
    return f"hm\n</think>\n\n{text}", ("hm", content, calls)


def _prose(text):
    return _answer(text, [], text)


def _written(text):
    return [("write", {"path": "a", "text": text})]


SLIPS = {
    "a call in unclosed thinking": (f"The notes should tell.\n\n{_READ}", ("The notes should tell.", "", _NOTES)),
    "a call in thinking without an answer": (f"hm\n{_READ}\n</think>\n\n", ("hm", "", _NOTES)),
    "a call that the thinking quotes": (f"Maybe\n{_READ}\n</think>\nNo.", (f"Maybe\n{_READ}", "No.", [])),
    "a draft of a call, and then the call": (f"{_READ}\nNo:\n{_READ}", (f"{_READ}\nNo:", "", _NOTES)),
    "a call that the thinking goes on from": (f"{_READ}\n{'no' * 101}", (f"{_READ}\n{'no' * 101}", "", [])),
    "doubled thinking tags": (f"<think>\nhm</think>\n</think>\n{_READ}", ("hm", "", _NOTES)),
    "no opening tag": _answer("I will look.\n\n" + _READ.removeprefix("<tool_call>\n"), content="I will look."),
    "no opening tag before JSON": _answer(f"So:\n{_JSON}\n</tool_call>", content="So:"),
    "no closing tag": _answer(_READ.removesuffix("\n</tool_call>")),
    "no closing tags": _answer(_READ.removesuffix("\n</function>\n</tool_call>")),
    "no end of the function": _answer(_READ.replace("</function>\n", "")),
    "a doubled opening tag": _answer(f"<tool_call>\n{_READ}"),
    "a doubled end of the function": _answer(_READ.replace("</function>", "</function>\n</function>")),
    "doubled ends of parameters": _answer(_READ.replace("</parameter>", "</parameter>\n</parameter>")),
    "a doubled closing tag": _answer(f"{_READ}\n</tool_call>\nDone.", content="Done."),
    "open parameters": _answer(_READ.replace("</parameter>\n", "")),
    "an open text": _answer(
        xml("write", path="a", text="- milk\n- eggs").replace("eggs\n</parameter>", "eggs"), _written("- milk\n- eggs")
    ),
    "no line breaks": _answer(_READ.replace("\n", "")),
    "two functions in one block": _answer((_READ * 2).replace("</tool_call><tool_call>\n", ""), _NOTES * 2),
    "other letter case": _answer(xml("Read", Path="notes.txt", lines=40)),
    "a prefix": _answer(xml("functions.read", path="notes.txt", lines=40)),
    "another order": _answer(xml("read", lines=40, path="notes.txt")),
    "Python literals": _answer(
        xml("plan", steps=_STEPS, title="['a']"), [("plan", {"steps": _STEPS, "title": "['a']"})]
    ),
    "tags in a value": _answer(xml("write", path="a", text=_POM), _written(_POM)),
    "an empty value": _answer(xml("write", path="a", text="").replace("\n\n", "\n"), _written("")),
    "a call in Python": _answer(f"<tool_call>\n{_JSON}\n</tool_call>".replace('"', "'")),
    "a missing brace": _answer(f"<tool_call>\n{_JSON[:-1]}\n</tool_call>"),
    "an extra brace": _answer(f"<tool_call>\n{_JSON}}}\n</tool_call>"),
    "the name last, and other types": _answer(
        '<tool_call>\n{\n  "arguments": {"lines": "40", "path": 7,},\n  "name": "READ"\n}\n</tool_call>',
        [("read", {"lines": 40, "path": "7"})],
    ),
    "raw line breaks and odd escapes": _answer(
        '<tool_call>{"name": "write", "arguments": {"path": "a", "text": "\\d\n\\ud83c\\udf89\\ud83c."}}</tool_call>',
        _written("\\d\n🎉\ufffd."),
    ),
    "a fence left open": _answer(f"```\nls\n{_READ}", content="```\nls"),
    "mentions": _prose("<function=read> is <functional>, like <function=read> and the <tool_call> tag.\n"),
    "a call in backticks": _prose(f"Write `<tool_call>{_JSON}</tool_call>` for that."),
    "a call in a fence": _prose(f"Like this:\n```xml\n{_READ}\n```"),
    "a pattern of a call": _prose('Use <tool_call>{"name": "NAME"}</tool_call> or <function=read></function>.'),
    "JSON that is no call": _prose(f'{_JSON}\n{{"name": "Kim"}}'),
}
