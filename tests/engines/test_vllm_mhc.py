"""mHC, with vLLM's PyTorch code as the oracle."""

import functools

import pytest
import torch

pytest.importorskip("vllm")

from tests.engines.checks import HIDDEN, assert_as_the_engine, normal, site
from tests.engines.vllm_modules import built

# isort: split
from vllm import ir
from vllm.model_executor.layers import mhc

ENGINE = "vLLM"


@pytest.fixture
def without_tilelang(monkeypatch):
    """vLLM's PyTorch code stands in for its kernels. It leaves the norm to them."""

    def stand_in(op_class):
        @functools.wraps(op_class.forward_cuda)
        def forward(self, norm_weight=None, norm_eps=0.0, **call):
            results = op_class.forward_native(self, **call)
            if norm_weight is None:
                return results
            native = ir.ops.rms_norm.impls["native"].impl_fn
            return *results[:-1], native(results[-1], norm_weight, norm_eps)

        monkeypatch.setattr(op_class, "forward_cuda", forward)

    for op_class in (mhc.MHCPreOp, mhc.MHCPostOp, mhc.MHCFusedPostPreOp):
        stand_in(op_class)


def test_mhc_gives_what_vllm_gives(plugin, without_tilelang):
    x, residual, post, comb, *parameters = site(torch.bfloat16).values()
    numbers = (1e-6, 1e-5, 1e-4, 1.5, 7)
    norm = {"norm_weight": normal(HIDDEN, dtype=torch.bfloat16), "norm_eps": 1e-5}
    pre, fused, after = (built(op) for op in (mhc.MHCPreOp, mhc.MHCFusedPostPreOp, mhc.MHCPostOp))
    assert_as_the_engine(lambda: pre(residual, *parameters, *numbers), [], ["mhc_pre"])
    assert_as_the_engine(lambda: after(x, residual, post, comb), [], ["mhc_post"])
    assert_as_the_engine(
        lambda: fused(x, residual, post, comb, *parameters, *numbers, **norm), [], ["mhc_fused"]
    )
    assert not plugin.said
