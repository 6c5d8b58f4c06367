"""Tiny draft heads with random weights, and their arithmetic in plain torch.

It is that of vLLM's `qwen3_5_mtp.py` and `llama_eagle3.py`: a head's row `i` takes the model's
hidden state `i` and token `i + 1`, and each further drafted token takes the head's own last output.
"""

import json
from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu
from transformers.modeling_layers import MtpLayer

from tests.models.checkpoints import edit_tensors
from tests.support.tiny_models import VOCAB_SIZE, load_oracle, randomize
from tokenmill.engine.speculation.draft_proposer import DraftProposer

HIDDEN, HEADS, KV_HEADS, HEAD_DIM, THETA, EPS = 72, 4, 2, 20, 50.0, 1e-5
DRAFT_VOCAB = 200


def _random(shapes):
    generator = torch.Generator().manual_seed(1)
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {
        f"{name}.weight": 1 + 0.3 * x if x.ndim == 1 else 1.3 * x * x.shape[1] ** -0.5
        for name, x in noise.items()
    }


class _Oracle:
    @torch.no_grad()
    def logprobs(self, tokens, draft):
        """The logprob that the head gives each token of a draft that follows `tokens`."""
        hidden, found = self.hidden_states(torch.tensor([tokens[:-1]])), []
        for count, token_id in enumerate(draft):
            embedded = self.embed(torch.tensor([*tokens[1:], *draft[:count]]))
            logits, own = self.head(embedded, hidden)
            found.append(logits[-1].log_softmax(0)[token_id].item())
            hidden = torch.cat([hidden, own[-1:]])
        return found


class Mtp(_Oracle):
    def __init__(self, folder):
        """Adds an MTP layer to a checkpoint of Qwen 3.5. The layer itself is transformers'."""
        self.model = load_oracle(folder)
        body, index = self.model.model, self.model.config.layer_types.index("full_attention")
        self.layer = randomize(type(body.layers[index])(self.model.config, index), seed=2).eval()
        self.embed = body.embed_tokens
        norms = dict.fromkeys(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), (HIDDEN,))
        self.own = _random({"fc": (HIDDEN, 2 * HIDDEN)} | norms)
        self.own |= {f"{name}.weight": self.own[f"{name}.weight"] - 1 for name in norms}
        stored = self.own | {f"layers.0.{k}": v for k, v in self.layer.state_dict().items()}
        edit_tensors(folder, lambda rest: rest | {f"mtp.{k}": v for k, v in stored.items()})

    def hidden_states(self, ids):
        return self.model.model(ids, use_cache=False).last_hidden_state[0]

    def head(self, embedded, hidden):
        def norm(name, x):
            gains = 1 + self.own[f"{name}.weight"]
            return rms_norm(x, (HIDDEN,), gains, self.model.config.rms_norm_eps)

        both = [norm("pre_fc_norm_embedding", embedded), norm("pre_fc_norm_hidden", hidden)]
        x, count = (torch.cat(both, 1) @ self.own["fc.weight"].T)[None], len(hidden)
        axes = () if self.model.config.model_type == "qwen3_next" else (3,)
        angles = self.model.model.rotary_emb(x, torch.arange(count).expand(*axes, 1, -1))
        causal = torch.full((1, 1, count, count), -torch.inf).triu(1)
        x = norm("norm", self.layer(x, position_embeddings=angles, attention_mask=causal)[0])
        return self.model.lm_head(x), x


class LastLayerMtp(Mtp):
    def __init__(self, folder):
        """Adds transformers' MTP layer to a checkpoint of DeepSeek V3 or of GLM."""
        self.model = load_oracle(folder)
        body, config = self.model.model, self.model.config
        self.layer = randomize(MtpLayer(config, type(body.layers[1]), type(body.norm), 1), seed=2)
        self.embed, start = body.embed_tokens, f"model.layers.{len(body.layers)}."
        stored = {
            start + name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm"): values
            for name, values in self.layer.state_dict().items()
        }
        edit_tensors(folder, lambda rest: rest | stored)

    def head(self, embedded, hidden):
        count = len(hidden)
        angles = self.model.model.rotary_emb(hidden, torch.arange(count)[None])
        causal = torch.full((1, 1, count, count), -torch.inf).triu(1)
        x = self.layer(embedded[None], hidden[None], angles, causal, None, None)[0]
        return self.model.lm_head(x), x


class NemotronMtp(Mtp):
    def __init__(self, folder):
        """Adds an MTP layer, which is one of transformers' with attention and one with experts."""
        self.model = load_oracle(folder)
        body = self.model.model
        self.layers = randomize(deepcopy(body.layers[-2:]), seed=2)
        self.embed = body.embeddings
        norms = dict.fromkeys(("0.enorm", "0.hnorm", "1.final_layernorm"), (HIDDEN,))
        self.own = _random({"0.eh_proj": (HIDDEN, 2 * HIDDEN)} | norms)
        stored = self.own | self.layers.state_dict()
        edit_tensors(folder, lambda rest: rest | {f"mtp.layers.{k}": v for k, v in stored.items()})

    def head(self, embedded, hidden):
        def norm(name, x):
            return rms_norm(x, (HIDDEN,), self.own[f"{name}.weight"], EPS)

        both = torch.cat([norm("0.enorm", embedded), norm("0.hnorm", hidden)], 1)
        x, count = (both @ self.own["0.eh_proj.weight"].T)[None], len(hidden)
        causal = torch.full((1, 1, count, count), -torch.inf).triu(1)
        x = norm("1.final_layernorm", self.layers[1](self.layers[0](x, attention_mask=causal))[0])
        return self.model.lm_head(x), x


class Eagle3(_Oracle):
    def __init__(self, model, folder, style="specforge", taps=(1, 2, 3), has_table=False):
        """Saves a head for `model` in `folder`. It reads the inputs of the layers `taps`."""
        self.model, self.taps, self.style = load_oracle(model), taps, style
        queries, keys, layer = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM, "midlayer."
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.own = _random(
            {
                "fc": (HIDDEN, 3 * HIDDEN),
                **{layer + name: (HIDDEN,) for name in norms},
                layer + "self_attn.q_proj": (queries, 2 * HIDDEN),
                layer + "self_attn.k_proj": (keys, 2 * HIDDEN),
                layer + "self_attn.v_proj": (keys, 2 * HIDDEN),
                layer + "self_attn.o_proj": (HIDDEN, queries),
                layer + "mlp.gate_proj": (50, HIDDEN),
                layer + "mlp.up_proj": (50, HIDDEN),
                layer + "mlp.down_proj": (HIDDEN, 50),
                "norm": (HIDDEN,),
                "lm_head": (DRAFT_VOCAB, HIDDEN),
                **({"embed_tokens": (VOCAB_SIZE, HIDDEN)} if has_table else {}),
            }
        )
        table = self.own.get("embed_tokens.weight", self.model.get_input_embeddings().weight)
        self.embed = table.__getitem__
        order = torch.randperm(VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
        self.ids = order[:DRAFT_VOCAB].sort().values
        stored = self.own | {"d2t": self.ids - torch.arange(DRAFT_VOCAB)}
        config = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN}
        config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
        config |= {"head_dim": HEAD_DIM, "intermediate_size": 50, "num_hidden_layers": 1}
        config |= {"rope_theta": THETA, "rms_norm_eps": EPS, "max_position_embeddings": 16}
        key = "eagle_aux_hidden_state_layer_ids"
        if style == "speculators":
            config = {"transformer_layer_config": config, "speculators_config": {}, key: list(taps)}
            stored = {name.replace(layer, "layers.0."): x for name, x in stored.items()}
        elif style == "specforge":
            config["eagle_config"] = {key: [each - 1 for each in taps]}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": DRAFT_VOCAB}))
        save_file(stored, folder / "model.safetensors")

    def hidden_states(self, ids):
        states = self.model(ids, use_cache=False, output_hidden_states=True).hidden_states
        return torch.cat([states[each][0] for each in self.taps], 1) @ self.own["fc.weight"].T

    def head(self, embedded, hidden):
        def weight(name):
            return self.own.get(f"{name}.weight", self.own.get(f"midlayer.{name}.weight"))

        def norm(name, x):
            return rms_norm(x, (HIDDEN,), weight(name), EPS)

        def turned(x):
            rates = THETA ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
            turns = torch.exp(1j * torch.arange(len(hidden))[:, None] * rates)
            x = torch.complex(*x.chunk(2, -1)) * turns
            return torch.cat([x.real, x.imag], -1)

        normed = norm("hidden_norm", hidden)
        both = torch.cat([norm("input_layernorm", embedded), normed], 1)
        q, k, v = (
            (both @ weight(f"self_attn.{each}_proj").T).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            for each in "qkv"
        )
        x = scaled_dot_product_attention(turned(q), turned(k), v, is_causal=True, enable_gqa=True)
        residual = normed if self.style == "speculators" else hidden
        residual = residual + x.transpose(0, 1).flatten(1) @ weight("self_attn.o_proj").T
        x = norm("post_attention_layernorm", residual)
        x = silu(x @ weight("mlp.gate_proj").T) * (x @ weight("mlp.up_proj").T)
        residual = residual + x @ weight("mlp.down_proj").T
        logits = torch.full((len(hidden), VOCAB_SIZE), -torch.inf)
        logits[:, self.ids] = norm("norm", residual) @ weight("lm_head").T
        return logits, residual


@contextmanager
def recorded_drafts():
    """Gives a list that fills with each draft's (tokens before it, tokens, probabilities)."""
    drafts, draft = [], DraftProposer._draft

    def recording(proposer, made, sequences):
        draft(proposer, made, sequences)
        drafts.extend((e.tokens[:], made.drafts[e], made.confidences[e]) for e in made.drafts)

    with patch.object(DraftProposer, "_draft", recording):
        yield drafts


def errors_against(oracle, drafts, depth=3):
    """Of the logprobs of each draft's first tokens."""
    expected = [oracle.logprobs(tokens, draft[:depth]) for tokens, draft, _ in drafts]
    actual = [each for *_, probabilities in drafts for each in probabilities[:depth]]
    return (torch.tensor(actual).log() - torch.tensor([x for each in expected for x in each])).abs()


def tensors_in(folder):
    return load_file(folder / "model.safetensors")
