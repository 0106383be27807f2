"""What the two models share: the count of cached tokens, and greedy decoding."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from gpt2_checkpoint import Checkpoint, InputError


def check_prompt(checkpoint: Checkpoint, prompt: Sequence[int], count: int) -> None:
    """The last of `count` new tokens is never fed back, so it needs no position."""
    if not len(prompt):
        raise InputError("the prompt is empty; give at least one character")
    if len(prompt) > checkpoint.positions:
        raise InputError(f"the prompt has {len(prompt)} tokens, and the model takes {checkpoint.positions}; shorten it")
    if count > (room := checkpoint.positions - len(prompt) + 1):
        raise InputError(f"a prompt of {len(prompt)} tokens leaves room for {room} more, not {count}; ask for fewer")


class Decoder(ABC):
    """A model with a key-value cache. Logits come back as NumPy arrays, so each call waits for the device."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.length = 0  # of the cache; lower it to go back to an earlier token

    @abstractmethod
    def _forward(self, tokens: list[int], every: bool) -> np.ndarray:
        """Caches `tokens` from position `length` on, and gives a row of logits for each, or for the last."""

    def feed(self, tokens: Sequence[int], every: bool = False) -> np.ndarray:
        """Appends `tokens`, and gives the logits after the last or, as a matrix, after every one."""
        tokens, limits = [int(token) for token in tokens], self.checkpoint
        if not 0 < len(tokens) <= limits.positions - self.length:
            raise InputError(f"got {len(tokens)} tokens, and the cache has room for {limits.positions - self.length}")
        if min(tokens) < 0 or max(tokens) >= limits.vocabulary:
            raise InputError(f"a token is outside the model's vocabulary, which is 0 to {limits.vocabulary - 1}")
        logits = self._forward(tokens, every)
        self.length += len(tokens)
        return logits if every else logits[0]

    def prefill(self, prompt: Sequence[int], every: bool = False) -> np.ndarray:
        """`feed`, from an empty cache."""
        check_prompt(self.checkpoint, prompt, 1)
        self.length = 0
        return self.feed(prompt, every)

    def step(self, token: int) -> np.ndarray:
        return self.feed([token])

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest next token, `count` times or up to and including the end-of-text token."""
        check_prompt(self.checkpoint, prompt, count)
        token = None
        for _ in range(count):
            token = int((self.prefill(prompt) if token is None else self.step(token)).argmax())
            yield token
            if token == self.checkpoint.end_token:
                return
