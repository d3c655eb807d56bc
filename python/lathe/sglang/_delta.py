"""The delta-rule layer of Qwen3-Next and Qwen3.5 in SGLang, between its two projections."""

from typing import Any

from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend

from lathe._engines.plugin import Plugin
from lathe.sglang._backend import PLAIN_POOLS, BackendHooks
from lathe.sglang._hooks import wrap
from lathe.sglang._qwen import QwenLayers
from lathe.sglang._replay import LOW_PARTS, ONE_STEP, RING
from lathe.sglang._trial import Forward


class _Hooks(BackendHooks):
    own_class = GDNAttnBackend
    subject = "the delta-rule layer"
    known_pools = (*PLAIN_POOLS, *RING, *LOW_PARTS, *ONE_STEP)

    def lacking_feature(self, kind: str, backend: Any, layer: Any) -> str | None:
        if lacking := super().lacking_feature(kind, backend, layer):
            return lacking
        if backend._round_beta_to_input_dtype:
            return "gdn_round_beta_to_input_dtype"
        scores_items = kind == "prefill" and backend.mis_metadata is not None
        return "multi-item scoring" if scores_items else None


def install(plugin: Plugin) -> None:
    hooks = _Hooks(plugin)
    qwen = QwenLayers(plugin, hooks)

    def construct(theirs: Forward, *values: Any, **keywords: Any) -> None:
        theirs(*values, **keywords)
        qwen.replace_forward()

    wrap(plugin, f"{hooks.path}.__init__", construct)
