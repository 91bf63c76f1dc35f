"""A peer in a process of its own, which is stopped except during its turns."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from typing import Any

from benchmarks import cases, peers, timing
from prim.engine import openmp


class Guest:
    def __init__(self, name: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.guest"],
            env=os.environ | {peers.GUEST_SETTING: name},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.version: str | None = self._ask("version")

    def set_up(self, group: str, data_type: str, label: str) -> bool:
        """Whether the peer has this case."""
        return self._ask("set_up", group, data_type, label)

    def turn(self, calls: int, warms_up: bool) -> float:
        openmp.end_threads()  # the host's would spin on
        return self._ask("turn", calls, warms_up)

    def _ask(self, *request: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        self._process.send_signal(signal.SIGCONT)
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = json.loads(self._process.stdout.readline())
        self._process.send_signal(signal.SIGSTOP)
        return answer

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _serve(name: str) -> None:
    answers = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):
        for line in sys.stdin:
            action, *arguments = json.loads(line)
            if action == "version":
                answer: Any = peers.versions().get(name)
            elif action == "set_up":
                problem = cases.set_up(*arguments)
                answer = name in problem.contenders
            else:
                answer = timing.turn(problem.contenders[name], *arguments)
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(os.environ[peers.GUEST_SETTING])
