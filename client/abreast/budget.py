"""How much work to put in one batch, learnt from how long batches take."""

import math

AIM_SECONDS = 0.25
GROWTH = 4


class Budget:
    """A size, in the caller's own unit of cost, that keeps a batch near `seconds`."""

    def __init__(self, first: int, most: int, seconds: float = AIM_SECONDS) -> None:
        self.size = first
        self._most, self._aim = most, seconds
        self._fastest = math.inf

    def record(self, cost: int, seconds: float) -> None:
        # A function with a high fixed cost per call misses the aim at any size, and gains most from batches.
        self._fastest = min(self._fastest, seconds)
        aim = max(self._aim, GROWTH * self._fastest)
        if seconds > aim:
            # By half at most, since one slow batch may be a capture.
            self.size = min(self.size, max(int(cost * aim / seconds), self.size // 2, 1))
        else:
            fits = cost * aim / max(seconds, aim / GROWTH)
            self.size = min(max(self.size, int(fits)), self._most)
