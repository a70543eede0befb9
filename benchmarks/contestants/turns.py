"""A contestant's side of taking turns. It also runs on Python 3.7, which stable-baselines needs."""

import json
import sys
import time


class Turns:
    """The first turn is one update. Each later one lasts the seconds that come on the standard input."""

    def __init__(self) -> None:
        self._end = 0.0

    def after_update(self, steps: int, **more: object) -> None:
        if time.perf_counter() >= self._end:
            print(json.dumps({"steps": int(steps), **more}), flush=True)
            seconds = sys.stdin.readline()
            if not seconds:
                sys.exit()
            self._end = time.perf_counter() + float(seconds)
