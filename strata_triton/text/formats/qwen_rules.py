"""The grammar of a call in Qwen's XML."""

from __future__ import annotations

from typing import Any

from ..call_grammar import CallRules
from ..value_grammar import ANY_TEXT, BLANK_TEXT, BLANKS, choice, literal
from .qwen_reader import CLOSE, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END

# Where the parser may take a value to end. An XML file can still hold such tags, with other text after them.
_ENDS_ANYWHERE = r"<\/parameter>\s*(<parameter=|<\/function>)|<\/function>\s*<\/tool_call>"
_ENDS_ON_A_LINE = r"<parameter=|<\/parameter>"


def last_tag(*closers: str) -> str:
    """Return a lexeme's body for the end of a call. The token that completes it may run on."""
    return f"({choice(list(map(literal, closers)))} {ANY_TEXT})"


def xml_call(call: CallRules) -> str:
    rules = call.rules

    def member(key: str, schema: Any, follower: str) -> str:
        return f"""{rules.lexeme(key + ' ">"')} {_value(call, schema, follower)}"""

    if call.is_loose:
        opening = rules.lexeme(f'{literal(FUNCTION)} {call.spellings} ">"') + f" {BLANKS}"
        ending = rules.lexeme(last_tag(FUNCTION_END, CLOSE))
    else:
        opening, ending = literal(f"{FUNCTION}{call.name}>\n"), literal(FUNCTION_END)
    return f"{opening} {call.tagged_arguments(literal(PARAMETER), ending, member)}"


def _value(call: CallRules, schema: Any, follower: str) -> str:
    """Return the rule for a value and the tags up to the next key."""
    rules = call.rules
    if not call.is_loose:
        next_tag = literal("\n" + (FUNCTION_END if follower == "end" else PARAMETER))
    elif follower == "end":
        next_tag = f"{BLANKS} {rules.lexeme(last_tag(FUNCTION_END, CLOSE))}?"
    else:
        next_tag = f"{BLANKS} {literal(PARAMETER)}"
    closing = literal(f"\n{PARAMETER_END}")
    if call.is_json(schema):
        value = call.values.value(schema)
        if call.is_loose:
            closed = f"({BLANKS} {literal(PARAMETER_END)})~1..2 {next_tag}"
            return f"{BLANKS} {value} ({closed} | {next_tag.removesuffix('?')})"
        return f'"\\n" {value} {closing} {next_tag}'

    # Text and the tag after it are one lexeme, as the lexer cannot go back.
    texts = call.bare_texts(schema) or ANY_TEXT
    if call.has_long_counts(schema):
        return rules.shortest(f'"\\n" {texts} {closing}') + f" {next_tag}"
    if call.is_loose:
        return rules.lexeme(_loose_text(texts, follower))
    return rules.lexeme(f'"\\n" {_value_text(texts)} {closing}') + f" {next_tag}"


def _value_text(texts: str, after_closing: str = "") -> str:
    """Leave out of a pattern what would end the value."""
    return rf"({texts} & ~/(?s:.*({_ENDS_ANYWHERE}).*|(.*\n)?({_ENDS_ON_A_LINE}{after_closing}).*)/)"


def _loose_text(texts: str, follower: str) -> str:
    """While an argument is due, a closing tag on its own line ends the value, so that the model must go on to that."""
    text, closed = _value_text(texts, "" if follower == "due" else r"\s*<"), f"{literal(PARAMETER_END)} {BLANK_TEXT}"
    if follower == "end":
        unclosed = f"{literal(FUNCTION_END)} {BLANK_TEXT} {last_tag(CLOSE)}?"
        own_line = f"({closed})~1..2 {last_tag(FUNCTION_END, CLOSE)}? | {unclosed}"
        inline = f"{closed} {last_tag(FUNCTION_END)} | {literal(FUNCTION_END)} {BLANK_TEXT} {last_tag(CLOSE)}"
    else:
        own_line, inline = f"({closed})~0..2 {literal(PARAMETER)}", f"{closed} {literal(PARAMETER)}"
    if texts == ANY_TEXT:
        unended = f" | {literal(CLOSE)} {BLANK_TEXT}" if follower == "end" else ""
        return f'{text} ("\\n" ({own_line}{unended}) | {inline})'
    # The parser drops a line break at each end, so only a value without any may lack those.
    one_line = f"({text} & /[^\\n]+/)"
    return f'("\\n" {text} | {one_line}) "\\n" ({own_line}) | "\\n"? {one_line} ({inline})'
