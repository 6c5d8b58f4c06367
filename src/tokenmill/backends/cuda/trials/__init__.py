"""How to run each kind of layer on its own, and what it should give.

Set-up runs a trial twice: without memory, to compile its kernels while the weights load, and then
on the card, to check those very builds.
"""

from tokenmill.backends.cuda.trials.caches import of_attention, of_gated_delta
from tokenmill.backends.cuda.trials.kinds import (
    AttentionTrial,
    GatedDeltaTrial,
    RowwiseTrial,
    SamplerTrial,
    Trial,
)
from tokenmill.backends.cuda.trials.products import (
    of_dense,
    of_embedding,
    of_experts,
    of_head,
    of_lora,
)
from tokenmill.backends.cuda.trials.rows import (
    of_add,
    of_gate,
    of_logit_rows,
    of_norm,
    of_sampler,
    of_wide_norm,
)

__all__ = [
    "AttentionTrial",
    "GatedDeltaTrial",
    "RowwiseTrial",
    "SamplerTrial",
    "Trial",
    "of_add",
    "of_attention",
    "of_dense",
    "of_embedding",
    "of_experts",
    "of_gate",
    "of_gated_delta",
    "of_head",
    "of_logit_rows",
    "of_lora",
    "of_norm",
    "of_sampler",
    "of_wide_norm",
]
