"""One way to call each implementation of the policy loss: a batch in, the gradients of its leaves out."""

import importlib
import importlib.util
import sys
from functools import cache, partial

import pytest
import torch
from torch.nn.functional import cross_entropy, linear, pad

from bench.conftest import DEVICE
from bench.loss_inputs import DTYPE, token_losses
from polia_kernels import PolicyObjective, linear_policy_loss, policy_loss

ON_GPU = DEVICE.type == "cuda"
SPARSE_TOLERANCE = 0.01
# What TRL's trainers use on a GPU. A CPU is about twice as fast with tiles that fit its cache.
TRL_COLUMNS = 32_768 if ON_GPU else 512
COMPILED_CHUNK_TOKENS = 4096 if ON_GPU else 1024


def _need_gpu(name):
    if not ON_GPU:
        pytest.skip(f"{name} runs only on a GPU")


def _options(batch):
    objective = PolicyObjective(kl_coef=batch.kl_coef, aggregation="token_mean")
    reference = batch.ref_logprobs if batch.kl_coef else None
    return {"ref_logprobs": reference, "objective": objective, "denominator": batch.denominator}


def polia(batch, **options):
    arguments = batch.hidden, batch.weight, batch.token_ids, batch.mask, batch.advantages
    return linear_policy_loss(*arguments, **_options(batch), **options).loss


def polia_on_logits(batch):
    logits = linear(batch.hidden, batch.weight)
    return policy_loss(logits, batch.token_ids, batch.mask, batch.advantages, **_options(batch)).loss


def _flat(batch):
    """States, ids, advantages and reference log-probs of the unmasked tokens."""
    per_token = batch.hidden, batch.token_ids, batch.advantages[:, None].expand_as(batch.mask), batch.ref_logprobs
    return [batch.unmasked(values) for values in per_token]


def _from_logprobs(logprobs_of, batch):
    states, token_ids, *rest = _flat(batch)
    return token_losses(logprobs_of(states, batch.weight, token_ids), *rest, batch.kl_coef).sum() / batch.denominator


def _loss_sum(logits, token_ids, advantages, ref_logprobs, kl_coef):
    logprobs = -cross_entropy(logits.float(), token_ids, reduction="none")
    return token_losses(logprobs, advantages, ref_logprobs, kl_coef).sum()


@cache
def _compiled_loss_sum():
    """Compiled anew for each shape, which gives the fastest code."""
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(_loss_sum, dynamic=False)


def on_logits(batch, *, compiled):
    states, *rest = _flat(batch)
    loss_sum = _compiled_loss_sum() if compiled else _loss_sum
    return loss_sum(linear(states, batch.weight), *rest, batch.kl_coef) / batch.denominator


def compiled_in_chunks(batch):
    """Each chunk runs its own backward, so that only its logits are alive."""
    states, *rest = _flat(batch)
    weight, chunks = batch.weight.detach().requires_grad_(batch.weight.requires_grad), []
    splits = [values.split(COMPILED_CHUNK_TOKENS) for values in (states.detach(), *rest)]
    for chunk, *per_token in zip(*splits, strict=True):
        chunks.append(chunk.requires_grad_())
        (_compiled_loss_sum()(linear(chunk, weight), *per_token, batch.kl_coef) / batch.denominator).backward()
    hidden_gradient = torch.autograd.grad(states, batch.hidden, torch.cat([chunk.grad for chunk in chunks]))
    return [*hidden_gradient, weight.grad][: len(batch.leaves)]


def trl(batch):
    function = pytest.importorskip("trl.kernels.chunked_logprob", reason="TRL is not installed").ChunkedLogProbFunction
    return _from_logprobs(lambda h, w, ids: function.apply(h, w, None, ids, 1.0, TRL_COLUMNS, None, 1.0, ())[0], batch)


def _liger(module):
    return pytest.importorskip(f"liger_kernel.{module}", reason="Liger is not installed")


def liger_chunked(batch):
    """All rollouts in one chunk. Without autocast, two of its GEMMs would run in fp32."""
    settings = {"beta": batch.kl_coef, "use_ref_model": batch.kl_coef > 0, "chunk_size": len(batch.mask)}
    loss = _liger("chunked_loss").LigerFusedLinearGRPOLoss(**settings, compiled=ON_GPU)
    arguments = batch.hidden, batch.weight, batch.token_ids, batch.mask, batch.advantages
    with torch.autocast(DEVICE.type, DTYPE, enabled=ON_GPU):
        return loss(*arguments, ref_per_token_logps=batch.ref_logprobs, num_items_in_batch=batch.denominator)[0]


def liger_on_logits(batch):
    _need_gpu("Liger's triton_grpo_loss")
    logits = linear(pad(batch.hidden, (0, 0, 0, 1)), batch.weight)  # it expects one more position than it scores
    tokens = batch.ref_logprobs, batch.token_ids, batch.advantages, batch.mask.int()
    settings = {"temperature": 1.0, "beta": batch.kl_coef, "eps_high": 0.2, "num_items_in_batch": batch.denominator}
    return _liger("transformers.grpo_loss").triton_grpo_loss(logits, None, *tokens, **settings, reduce=True)[0]


def liger_sm90(batch):
    _need_gpu("Liger's SM90 kernel")
    pytest.importorskip("cutlass.cute", reason="Liger's SM90 kernel needs nvidia-cutlass-dsl, which is not installed")
    function = _liger("ops").LigerFusedLinearScaledCrossEntropyFunction
    return _from_logprobs(lambda *arguments: -function.apply(*arguments), batch)


def _verl(module):
    """verl's kernels need only torch, but its packages import Ray. `pip install --no-deps verl` is enough here."""
    for package in ("verl", "verl.utils"):
        if package not in sys.modules:
            specification = importlib.util.find_spec(package) or pytest.skip("verl is not installed")
            sys.modules[package] = importlib.util.module_from_spec(specification)
    return importlib.import_module(f"verl.utils.{module}")


def verl_torch(batch):
    function = _verl("experimental.torch_functional").FusedLinearForPPO(chunk_size=2048 if ON_GPU else 512)
    return _from_logprobs(lambda *arguments: function(*arguments)[0], batch)


def verl_triton(batch):
    _need_gpu("verl's linear_cross_entropy")
    function = _verl("kernel.linear_cross_entropy").linear_cross_entropy
    return _from_logprobs(lambda *arguments: function(*arguments, 1.0, "none")[0], batch)


def _differentiated(loss_of, *, filtered=False):
    def gradients(batch):
        return torch.autograd.grad(loss_of(batch.without_tied_rollouts() if filtered else batch), batch.leaves)

    return gradients


_compiled = partial(on_logits, compiled=True)
IMPLEMENTATIONS = {
    "polia": _differentiated(polia),
    "polia, sparse": _differentiated(partial(polia, gradient_tolerance=SPARSE_TOLERANCE)),
    "TRL": _differentiated(trl),
    "Liger on logits": _differentiated(liger_on_logits),
    "torch.compile": _differentiated(_compiled),
    "torch.compile, chunked": compiled_in_chunks,
    "polia on logits": _differentiated(polia_on_logits),
    "eager": _differentiated(partial(on_logits, compiled=ON_GPU)),
    "Liger chunked": _differentiated(liger_chunked),
    "Liger SM90": _differentiated(liger_sm90),
    "verl torch": _differentiated(verl_torch),
    "verl Triton": _differentiated(verl_triton),
    "polia, filtered": _differentiated(polia, filtered=True),
    "TRL, filtered": _differentiated(trl, filtered=True),
    "Liger on logits, filtered": _differentiated(liger_on_logits, filtered=True),
    "torch.compile, filtered": _differentiated(_compiled, filtered=True),
}
