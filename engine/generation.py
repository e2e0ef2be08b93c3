"""The loop that writes an answer: prefill the prompt, then decode token by token, or in speculative rounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from ..trace import Round, Trace
from .errors import EngineError
from .faults import first_fault
from .kernels.operands import UNDO
from .sampling import Sampling
from .session import Session
from .speculation import Drafter, Guess, ModelDrafter, MtpDrafter, NgramDrafter, before_the_end, judge

if TYPE_CHECKING:
    from .model import Model

MOST_DRAFT_TOKENS = UNDO // 2


class Token(NamedTuple):
    id: int
    text: str  # what it adds to the answer: empty for an end token, or until a split character is whole
    logits: np.ndarray  # [vocabulary], from which it was chosen
    pass_index: int  # of the pass that made those logits
    origin: Literal["sampled", "accepted", "corrected", "bonus"]


def make_drafter(draft: Model | str | None, session: Session) -> Drafter | None:
    """`draft` is a loaded model, the name or path of one, "mtp" or "ngram"."""
    from .model import load

    if draft is None:
        return None
    if not session.use_cache:
        raise EngineError("Speculation needs the cache. Leave out the draft, or switch the cache back on.")
    if str(draft).lower() == "ngram":
        return NgramDrafter()
    if str(draft).lower() == "mtp":
        return MtpDrafter(session)
    if isinstance(draft, str):
        draft = load(draft, session.model.kernels, threads=session.model.threads)
    return ModelDrafter(draft, session)


class Generation:
    """An answer in the making. Iterate over it for tokens as they come; `ids`, `text` and `trace` grow meanwhile.

    `sampling` may be changed between tokens. An end token is the last of `ids`, and adds no text.
    `checkpoint_at` is how much of the prompt a later one will share: see Session.read.
    """

    def __init__(
        self,
        session: Session,
        prompt_ids: Sequence[int],
        max_tokens: int,
        sampling: Sampling | None = None,
        *,
        seed: int | np.random.Generator | None = None,
        drafter: Drafter | None = None,
        draft_tokens: int = 4,
        ignore_end: bool = False,
        checkpoint_at: int = 0,
    ) -> None:
        if max_tokens < 1:
            raise EngineError(f"The number of tokens to generate must be 1 or more, not {max_tokens}.")
        if not 1 <= draft_tokens <= MOST_DRAFT_TOKENS:
            raise EngineError(f"draft-tokens must be from 1 to {MOST_DRAFT_TOKENS}, not {draft_tokens}.")
        if isinstance(seed, int) and seed < 0:
            raise EngineError(f"The seed must be 0 or more, not {seed}.")
        self.session, self.drafter, self.draft_tokens = session, drafter, draft_tokens
        self.prompt_ids = session.model.check_ids(prompt_ids)
        self.sampling = sampling or Sampling()
        self.judge = judge  # the exercises put a learner's rule here
        self.dictated: Sequence[int] = ()  # the answer's start, if it is not the model's to choose. No drafter is told.
        self.ids: list[int] = []
        self.text = ""
        self.stop_reason: Literal["end", "length", "context", "interrupted"] | None = None
        self._max_tokens, self._checkpoint_at = max_tokens, checkpoint_at
        self._limit = min(len(self.prompt_ids) + max_tokens, session.model.context + 1)
        self._stop_ids = frozenset() if ignore_end else session.model.tokenizer.stop_ids
        self._rng = np.random.default_rng(seed)
        self._recorder = session.run.recorder
        self._first_pass, self._end_pass = len(self._recorder.passes), None
        self._tokens = self._with_text()

    def __iter__(self) -> Iterator[Token]:
        return self._tokens

    def finish(self) -> Generation:
        for _ in self:
            pass
        return self

    def _choose(self) -> Iterator[Token]:
        session, text = self.session, list(self.prompt_ids)
        logits = session.read(text, checkpoint_at=self._checkpoint_at)
        tokens = self._settle(text, [], logits)
        while True:
            yield from tokens
            if self.drafter and len(text) == len(self.prompt_ids):
                self.drafter.prepare(self.prompt_ids, self._checkpoint_at)
            text += [token.id for token in tokens]
            if guesses := self._draft(text):
                drafted = [guess.token for guess in guesses]
                logits = session.feed([text[-1], *drafted], "verify", logits=1 + len(drafted), tentative=True)
            else:
                logits = session.feed(text[-1:]) if session.use_cache else session.read(text, "decode")
            tokens = self._settle(text, guesses, logits)

    def _draft(self, text: list[int]) -> list[Guess]:
        count = min(self.draft_tokens, self._limit - len(text) - 1)
        if not self.drafter or not count:
            return []
        return list(islice(before_the_end(self.drafter.guesses(text, self.sampling, self._rng), self._stop_ids), count))

    def _settle(self, text: list[int], guesses: list[Guess], logits: np.ndarray) -> list[Token]:
        """The tokens that one pass yields: the guesses up to the first rejection, then one of the model's own."""
        tokens: list[Token] = []
        pass_index = len(self._recorder.passes) - 1
        for row, guess in zip(logits, [*guesses, None], strict=True):
            history = text + [token.id for token in tokens] if tokens else text
            if self.session.run.hooks and not np.isfinite(row.max()):  # a hook may rule tokens out with minus infinity
                raise first_fault(self.session)
            if dictated := self.dictated[len(history) - len(self.prompt_ids) :]:
                chosen = dictated[0]
            elif guess is None:
                chosen = self.sampling.choose(row, history, self._rng)
            else:
                chosen = self.judge(guess, self.sampling.candidates(row, history), self._rng)
            if guess is None:
                origin = "bonus" if guesses else "sampled"
            else:
                origin = "accepted" if chosen == guess.token else "corrected"
            tokens.append(Token(chosen, "", row, pass_index, origin))
            if origin != "accepted":
                break
        if guesses:
            drafted = tuple(guess.token for guess in guesses)
            self._recorder.rounds.append(Round(pass_index, drafted, len(tokens) - 1, tokens[-1].id))
            self.session.rewind(len(text) + len(tokens) - 1)
        return tokens

    def _with_text(self) -> Iterator[Token]:
        decoder = self.session.model.tokenizer.stream()
        for token in self._choose():
            self.ids.append(token.id)
            if token.id in self._stop_ids:
                self.stop_reason = "end"
            elif len(self.prompt_ids) + len(self.ids) == self._limit:
                self.stop_reason = "length" if len(self.ids) == self._max_tokens else "context"
            text = "" if self.stop_reason == "end" else decoder.push(token.id)
            if self.stop_reason:
                text += decoder.flush()
                self._end_pass = len(self._recorder.passes)
            self.text += text
            yield token._replace(text=text)
            if self.stop_reason:
                return

    @property
    def trace(self) -> Trace:
        """The record of this answer so far."""
        session, model = self.session, self.session.model
        trace = self._recorder.trace(self._first_pass, self._end_pass)
        mentioned = {*self.prompt_ids, *self.ids, *(token for each in trace.passes for token in each.ids)}
        return replace(
            trace,
            shape=model.shape,
            draft_shape=self.drafter.session.model.shape if isinstance(self.drafter, ModelDrafter) else None,
            pieces={token: model.tokenizer.piece(token) for token in sorted(mentioned)},
            notes={
                "model": model.name,
                "kernels": model.kernels,
                "threads": model.threads,
                "chunk": session.chunk,
                "cache_format": session.cache_format,
                "load_seconds": model.load_seconds,
                "prompt_ids": list(self.prompt_ids),
                "ids": list(self.ids),
            },
        )
