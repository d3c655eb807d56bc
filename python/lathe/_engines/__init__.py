"""What the plug-ins for vLLM and SGLang share. This file imports nothing heavy."""

import logging
import os


def is_switched_on() -> bool:
    value = os.environ.get("LATHE_PLUGIN", "").strip()
    if value not in ("", "0", "1"):
        logging.getLogger("lathe").warning(
            f"LATHE_PLUGIN must be 1 or 0, got {value!r}; it is off."
        )
    return value == "1"
