"""Records of sweeps: one line of JSON for each problem, with the times of its best configs.

A config is named by the values of its knobs, as in "256,2,1,1,1". A record may be xz-compressed.
"""

import json
import lzma
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Problem = dict[str, Any]

# Those that the planners are fitted to.
RECORDS = {
    name: Path(__file__).with_name(f"{name}_sweeps_h100.jsonl.xz")
    for name in ("norm", "norm_many_streams", "other")
}

# A config that takes longer than this many times the best is left out.
SLOWEST = 1.2


@dataclass(frozen=True)
class Sweep:
    problem: Problem
    us: dict[str, float]

    @staticmethod
    def of(problem: Problem, times: dict[str, float]) -> "Sweep":
        """`times` has whole configs as its keys."""
        limit = SLOWEST * min(times.values())
        kept = {name_of(config): round(us, 3) for config, us in times.items() if us <= limit}
        return Sweep(problem, kept)

    def line(self) -> str:
        return json.dumps({"problem": self.problem, "us": self.us}, separators=(",", ":")) + "\n"

    def ratio(self, config: str) -> float:
        """A config's time over the best. It is infinite for one that was left out."""
        return self.us.get(name_of(config), float("inf")) / min(self.us.values())


def name_of(config: str) -> str:
    return ",".join(re.findall(r"=(\d+)", config))


def read(path: Path) -> list[Sweep]:
    data = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    return [Sweep(**json.loads(line)) for line in data.splitlines()]
