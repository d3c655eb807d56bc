"""The layers of Kimi Linear, Kimi K3 and GLM-5 in SGLang, which have a decay for each channel."""

from typing import Any

from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend

from lathe._engines.plugin import Plugin
from lathe.sglang._backend import BackendHooks


class _Hooks(BackendHooks):
    own_class = KDAAttnBackend
    subject = "the KDA layer"
    channel_decay = True

    def lacking_feature(self, kind: str, backend: Any, layer: Any) -> str | None:
        if backend.accept_count is not None:
            return "drafts' states that FlashInfer accepts in place"
        # That is one launch with the norm, which the backend's call does not have.
        if kind == "decode" and getattr(layer, "_k3_fused_decode_args", None) is not None:
            return "Kimi K3's fused decode"
        return super().lacking_feature(kind, backend, layer)


def install(plugin: Plugin) -> None:
    _Hooks(plugin)
