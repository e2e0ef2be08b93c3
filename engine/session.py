"""A model with a text in progress: the tokens so far, each layer's state, and the record."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from copy import copy
from typing import TYPE_CHECKING, cast

import numpy as np

from ..trace import Pass
from .deltanet import DeltaNet, DeltaState
from .errors import EngineError
from .faults import first_fault
from .hooks import Hook, check_hooks
from .kernels.operands import KVCache
from .recorder import ModelRole, Recorder
from .seam import Seam
from .taping import Tapes
from .transformer import LayerState

if TYPE_CHECKING:
    from .model import Model

CHUNK = 512


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    return next((index for index in range(shorter) if first[index] != second[index]), shorter)


class Session:
    """Feed it tokens, get logits, and take tokens back.

    `cache_format` is "F16" or "F32". With `use_cache=False` every read starts again from the first token.
    """

    def __init__(
        self,
        model: Model,
        *,
        chunk: int = CHUNK,
        cache_format: str | None = None,
        hooks: Sequence[Hook] = (),
        skip_layers: Collection[int] = (),
        use_cache: bool = True,
        record: bool = True,
    ) -> None:
        self.cache_format = (cache_format or ("F16" if model.kernels == "fast" else "F32")).upper()
        if self.cache_format not in ("F16", "F32"):
            raise EngineError(f"The engine's cache is F16 or F32, not {cache_format!r}.")
        if chunk < 1:
            raise EngineError(f"A chunk must hold at least 1 token, not {chunk}.")
        for layer in skip_layers:
            model.check_layer(layer)
        if hooks:
            check_hooks(hooks, model.operations, model.layers + bool(model.mtp))
        self.model, self.chunk, self.skip_layers, self.use_cache = model, chunk, frozenset(skip_layers), use_cache
        self.role: ModelRole = "target"
        self.run = Seam(model.kernel_set, model.threads, Recorder(), tuple(hooks), record)
        self._tapes = Tapes(self.run, model.transformer.blocks)
        self.streams: list[np.ndarray] | None = None  # each token's last residual stream, if a drafter wants them
        self.reset()
        self._deltanet_layers = [layer for layer, state in enumerate(self.states) if isinstance(state, DeltaState)]

    def reset(self) -> None:
        """Forget every token."""
        self._tapes.make_way()
        self.ids: list[int] = []
        self.states: list[LayerState] = [b.mixer.new_state(self.cache_format) for b in self.model.transformer.blocks]
        self._checkpoint: tuple[int, dict[int, LayerState]] | None = None
        if self.streams is not None:
            self.streams.clear()

    def record_afresh(self) -> None:
        self.run.recorder = self.run.recorder.afresh()

    def one_pass(
        self,
        phase: str,
        position: int,
        ids: Sequence[int],
        logits: int,
        role: ModelRole | None = None,
        size: Hashable = None,
    ) -> AbstractContextManager[None]:
        index = len(self.run.recorder.passes)
        return self.run.one_pass(Pass(index, phase, position, len(ids), logits, role or self.role, tuple(ids)), size)

    def feed(self, ids: Sequence[int], phase: str = "decode", logits: int = 1, tentative: bool = False) -> np.ndarray:
        """One pass. Returns the logits after each of the last `logits` tokens, [logits, vocabulary].

        Tentative tokens are ones that `rewind` may be asked to take back.
        """
        ids = self.model.check_ids(ids, after=len(self.ids))
        if not 0 <= logits <= len(ids):
            raise EngineError(f"A pass of {len(ids)} tokens has logits for 0 to {len(ids)} of them, not {logits}.")
        for layer in self._deltanet_layers:
            state = cast(DeltaState, self.states[layer])
            state.undo = (state.undo or []) if tentative else None
        transformer, size = self.model.transformer, (self.role, len(ids), logits, self.skip_layers)

        def forward(ids: np.ndarray) -> list[np.ndarray]:
            stream = transformer(self.run, ids, self.states, self.skip_layers)
            return [stream, transformer.predict(self.run, stream[-logits:])] if logits else [stream]

        # A tape pays only if passes like this one will follow. It has no hooks, and keeps nothing for DeltaNet's undo.
        in_python = phase == "prefill" or self.run.hooks or self.skip_layers or (tentative and self._deltanet_layers)
        self._tapes.make_way(len(self.ids) + len(ids))
        try:
            with self.one_pass(phase, len(self.ids), ids, logits, size=size):
                given = np.array(ids, np.int32)
                results = forward(given) if in_python else self._tapes(forward, given, len(self.ids), self.states, size)
        except BaseException:
            self.reset()  # some layers have seen the tokens and some have not
            raise
        self.ids += ids
        if self.streams is not None:
            self.streams.extend(results[0])
        if not logits:
            return np.empty((0, self.model.vocabulary), np.float32)
        if not self.run.hooks and not np.isfinite(results[1]).all():  # whoever set a hook may be looking for these
            raise first_fault(self)
        return results[1]

    def read(self, ids: Sequence[int], phase: str = "prefill", logits: int = 1, checkpoint_at: int = 0) -> np.ndarray:
        """Make `ids` the whole text, running in chunks only what the cache lacks. Returns logits as `feed` does.

        A sliding window or DeltaNet can't go back far. `checkpoint_at` keeps what they need to return to that length.
        """
        ids = self.model.check_ids(ids)
        first_wanted = len(ids) - logits
        self.rewind(min(common_prefix(self.ids, ids), first_wanted) if self.use_cache else 0)
        forgetful = [layer for layer, state in enumerate(self.states) if _forgets(state)]
        scores = np.empty((logits, self.model.vocabulary), np.float32)
        while (start := len(self.ids)) < len(ids):
            end = min(start + self.chunk, len(ids))
            if forgetful and start < checkpoint_at:
                end = min(end, checkpoint_at)
            wanted = max(0, end - max(start, first_wanted))
            scores[end - wanted - first_wanted :][:wanted] = self.feed(ids[start:end], phase, wanted)
            if end == checkpoint_at:
                self._checkpoint = end, {layer: _snapshot(self.states[layer]) for layer in forgetful}
        return scores

    def rewind(self, length: int) -> int:
        """Go back to `length` tokens, or failing that to the checkpoint or the start. Returns how many remain."""
        length = min(length, len(self.ids))
        if self._checkpoint and self._checkpoint[0] > length:
            self._checkpoint = None
        if not all(state.can_rewind(length) for state in self.states):
            length, saved = self._checkpoint or (0, {})
            self.states = [_snapshot(saved[i]) if i in saved else state for i, state in enumerate(self.states)]
        if length <= 0:
            if self.ids:
                self.reset()
            return 0
        self._undo_deltanet(length)
        for state in self.states:
            if isinstance(state, KVCache):
                state.length = min(state.length, length)  # later keys and values are simply written over
        del self.ids[length:]
        if self.streams is not None:
            del self.streams[length:]
        return length

    def _undo_deltanet(self, length: int) -> None:
        """Restore each state from before the pass that crossed `length`, and replay that pass's tokens up to there."""
        replays = []
        for layer, (block, state) in enumerate(zip(self.model.transformer.blocks, self.states, strict=True)):
            if isinstance(state, DeltaState) and isinstance(block.mixer, DeltaNet):
                undo, state.undo = state.undo or [], None
                if state.length > length:
                    state.length, state.recent, state.memory, inputs = [u for u in undo if u.length <= length][-1]
                    if kept := length - state.length:
                        replays.append((layer, block.mixer, state, [each[:kept] for each in inputs]))
        if replays:
            position = replays[0][2].length
            with self.one_pass("rollback", position, self.ids[position:length], 0):
                for layer, mixer, state, inputs in replays:
                    self.run.layer = layer
                    mixer.remember(self.run, state, *inputs)


def _forgets(state: LayerState) -> bool:
    return isinstance(state, DeltaState) or state.window is not None


def _snapshot(state: LayerState) -> LayerState:
    """A shallow copy is enough: a window moves to new arrays when it slides, and DeltaNet at every pass."""
    state = copy(state)
    if isinstance(state, DeltaState):
        state.undo = None
    return state
