"""Hold a call to the tools' names and schemas, from the moment at which the model begins it."""

from __future__ import annotations

from .call_reader import CallReader
from .matcher import GrammarMatcher


class CallHold:
    """The parser says where a call begins and ends, so prose is sampled without a mask."""

    def __init__(self, grammar: GrammarMatcher) -> None:
        """Each call gets a copy of the `grammar`, which other replies may share."""
        self._grammar = grammar
        self._call: CallReader | None = None
        self.matcher: GrammarMatcher | None = None

    def follow(self, token: int, call: CallReader | None, unparsed: bytes) -> None:
        """Note a token, the call that is open after it, and the bytes that the parser has not had yet."""
        if call is not self._call:
            self._call = call
            self.matcher = self._grammar.after(call.open_text.encode() + unparsed) if call else None
        elif self.matcher:
            self.matcher.accept(token)
        if self.matcher and self.matcher.is_complete:
            self.matcher = None
