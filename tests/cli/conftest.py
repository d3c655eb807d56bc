import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("LATHE_BUILD_DIR", ROOT / "build"))


class Command:
    """The built `lathe`, with a cache of its own and no driver."""

    def __init__(self, folder):
        self.folder = folder
        self.build = BUILD
        kept = {k: v for k, v in os.environ.items() if not k.startswith("LATHE_")}
        self.environment = kept | {
            "LATHE_CACHE_DIR": str(folder / "cache"),
            "LATHE_CUDA_LIBRARY": str(folder / "no-driver.so"),
        }

    def emulate(self):
        emulator = str(BUILD / "lib/liblathe_emulator.so")
        self.environment |= {"LATHE_CUDA_LIBRARY": emulator, "LATHE_NVRTC_LIBRARY": emulator}

    def run(self, *words, code=0, program="lathe", stdin="", prepare=None, **environment):
        result = subprocess.run(
            [BUILD / "bin" / program, *map(str, words)],
            env={k: v for k, v in (self.environment | environment).items() if v is not None},
            cwd=self.folder,
            input=stdin,
            preexec_fn=prepare,
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def report(self, *words, **options):
        return json.loads(self.run(*words, "--json", **options).stdout)

    def manifest(self, content):
        if isinstance(content, dict):
            content = json.dumps({"version": 1, "ops": [content]})
        path = self.folder / "manifest.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path


@pytest.fixture
def cli(tmp_path):
    return Command(tmp_path)
