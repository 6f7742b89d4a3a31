"""Decides when the threads for large copies may spin between them, which is quick but keeps their cores busy."""

_CLOSE_SECONDS = 0.001
_SUSTAINED_SECONDS = 0.03
_MOST_CHANCES, _SECONDS_A_CHANCE = 4, 2.0


class Spinning:
    """They spin in a burst of back-to-back runs that has lasted longer than a camera's frame.

    A few bursts are given the chance from their start, but too few for a loop that runs several models on each frame.
    """

    def __init__(self) -> None:
        self._start = self._end = self._burst_start = 0.0
        self._has_chance = False
        self._chances, self._counted_at = float(_MOST_CHANCES), 0.0

    def begin_run(self, now: float) -> None:
        if now - self._end > _CLOSE_SECONDS and now - self._end > (self._end - self._start) / 4:
            self._burst_start, self._has_chance = now, False
        self._start = now

    def end_run(self, now: float) -> None:
        self._end = now

    def is_allowed(self) -> bool:
        now = self._start
        if self._has_chance or now - self._burst_start > _SUSTAINED_SECONDS:
            return True
        self._chances = min(self._chances + (now - self._counted_at) / _SECONDS_A_CHANCE, _MOST_CHANCES)
        self._counted_at = now
        if now > self._burst_start and self._chances >= 1:
            self._chances, self._has_chance = self._chances - 1, True
        return self._has_chance
