"""The plug-in for SGLang, which calls `register` in each of its processes. See docs/engines.md."""

import logging

from lathe._engines import is_switched_on

_PARTS = {
    "the delta-rule layer": "lathe.sglang._delta",
    "the KDA layer": "lathe.sglang._channel_delta",
    "RMSNorm": "lathe.sglang._norms",
    "mHC": "lathe.sglang._mhc",
}


def register() -> None:
    if not is_switched_on():
        return
    import sglang

    from lathe._engines.plugin import Plugin

    Plugin("SGLang", logging.getLogger("sglang.lathe")).install(sglang.__version__, _PARTS)
