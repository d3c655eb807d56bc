"""The plug-in for vLLM, which calls `register` in each of its processes. See docs/engines.md."""

from lathe._engines import is_switched_on

_PARTS = {
    "the delta-rule layer": "lathe.vllm._delta",
    "the KDA layer": "lathe.vllm._channel_delta",
    "RMSNorm": "lathe.vllm._norms",
    "mHC": "lathe.vllm._mhc",
}


def register() -> None:
    if not is_switched_on():
        return
    import vllm
    from vllm import envs
    from vllm.logger import init_logger

    from lathe._engines.plugin import Plugin

    plugin = Plugin("vLLM", init_logger("vllm.lathe"))
    if envs.VLLM_BATCH_INVARIANT:
        return plugin.decline("everything", "VLLM_BATCH_INVARIANT is set")
    plugin.install(vllm.__version__, _PARTS)
