"""From tokens to text, one token at a time."""

from collections.abc import Container, Iterable

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from deployments.engine.interface import Delta, FinishReason


class Detokenizer:
    """Decodes an answer, holding back the bytes of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, hidden: Container[int], mid_text: bool) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._restart(mid_text)

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._held.append(token)
        try:
            text: str | None = self._stream.step(self._tokenizer, token)
        except Exception:
            # With byte fallback, one invalid byte changes how the bytes before it decode, and
            # the stream gives up with a plain `Exception`. What was sent stands; go on from here.
            return self.flush()
        if text is None:
            return ""
        self._held.clear()
        return text

    def flush(self) -> str:
        """Return what is held back, with U+FFFD for an unfinished character."""
        if not self._held:
            return ""
        lead = self._lead()
        text: str = self._tokenizer.decode(lead + self._held)
        self._restart(mid_text=True)
        return text.removeprefix(self._tokenizer.decode(lead))

    def _restart(self, mid_text: bool) -> None:
        self._stream = DecodeStream(skip_special_tokens=False)
        self._held: list[int] = []
        if mid_text:
            for token in self._lead():
                self._stream.step(self._tokenizer, token)

    def _lead(self) -> list[int]:
        """Return tokens to decode first, as SentencePiece drops the space that begins a text."""
        return list(self._tokenizer.encode("a", add_special_tokens=False).ids)


class StopScanner:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._initials = {stop[0] for stop in self._stops}
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        if not self._held and self._initials.isdisjoint(text):
            return text
        text, self._held = self._held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for at, char in enumerate(text):
            if char in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                self._held = text[at:]
                return text[:at]
        return text

    def flush(self) -> str:
        """Return what is held back: the answer ended before it became a stop string."""
        held, self._held = self._held, ""
        return held


class Answer:
    """The text of one choice, however its tokens are grouped on arrival."""

    def __init__(self, detokenizer: Detokenizer, scanner: StopScanner) -> None:
        self._detokenizer = detokenizer
        self._scanner = scanner
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None

    def advance(self, delta: Delta) -> str:
        """Return the text that `delta` makes ready. Tokens after a stop string do not count."""
        scanner, text = self._scanner, ""
        for token in delta.tokens:
            self.num_tokens += 1
            text += scanner.push(self._detokenizer.push(token))
            if scanner.stopped:
                self.finish_reason = "stop"
                return text
        if delta.finish_reason:
            text += scanner.push(self._detokenizer.flush()) + scanner.flush()
            self.finish_reason = "stop" if scanner.stopped else delta.finish_reason
        return text
