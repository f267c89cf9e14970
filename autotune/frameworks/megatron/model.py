"""The flags with which Megatron-LM builds the model. Checked against megatron-core 0.21.0."""

import math
from itertools import groupby
from typing import Any

from autotune.frameworks.export import Refusal, present, refuse
from autotune.frameworks.hyperparameters import (
    TRY_TRANSFORMERS,
    USUAL_INIT_STD,
    Hyperparameters,
    Rotary,
    hyperparameters,
    key_heads,
    parts_of,
    yarn_attention_factor,
)
from autotune.specs.models.architecture import Block
from autotune.specs.models.parts.attention import LatentAttention, SelfAttention
from autotune.specs.models.parts.feed_forward import FeedForward
from autotune.specs.models.parts.recurrent import Recurrent
from autotune.specs.settings.training import Job

# The features of a model that Megatron-DeepSpeed, its fork, also builds.
SHARED_FEATURES = (
    *("epsilon", "gelu", "rotary_base", "rotary_fraction"),
    *("attention_dropout", "hidden_dropout", "qkv_output_MLP_bias"),
)
_FEATURES = (
    *SHARED_FEATURES,
    *("linear_scaling", "llama3_scaling", "yarn_scaling", "unrotated_layers"),
    *("qkv_bias", "qk_norm", "window", "some_windows", "raw_scores", "aux_loss", "jitter"),
    *("latent", "indexer", "interleaved_indexer", "gated_attention", "delta_rule", "mamba"),
    *("shared_experts", "dense_layers", "sigmoid_router", "router_scale", "router_groups"),
    *("sinks", "clamped_swiglu", "centred_norms", "relu2", "unpositioned", "tower"),
)
_LLAMA3_SCALING = (1, 4, 8192)  # fixed in RotaryEmbedding._apply_scaling
_LATENT_EPSILON = 1e-6  # transformers' norms of the latents ignore the model's own
_HYBRID_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]


def shared_model_options(job: Job) -> dict[str, Any]:
    """Those that Megatron-DeepSpeed spells in the same way."""
    shape, model = job.shape, hyperparameters(job)
    dropout, rotary = model.dropout, model.rotary
    # Megatron's fused kernel for the bias and the GELU is its only tanh approximation.
    if model.config and model.activation == "gelu_tanh" and "MLP" not in model.biased:
        raise Refusal(
            "Megatron has the model's tanh GELU only together with biases", TRY_TRANSFORMERS
        )
    return {
        "num-layers": shape.layers,
        "hidden-size": shape.hidden,
        "ffn-hidden-size": shape.ffn_hidden,
        "num-attention-heads": shape.heads,
        "kv-channels": shape.head_dim,
        "seq-length": job.seq_len,
        "max-position-embeddings": max(job.seq_len, shape.learned_positions),
        "swiglu": shape.gated,
        "no-bias-gelu-fusion": model.activation == "gelu",
        "disable-bias-linear": "MLP" not in model.biased,
        "untie-embeddings-and-output-weights": not shape.tied_embeddings,
        "attention-dropout": dropout and plain(dropout.attention),
        "hidden-dropout": dropout and plain(dropout.residual),
        "rotary-percent": rotary.fraction if rotary and rotary.fraction < 1 else None,
        "init-method-std": None if model.init_std == USUAL_INIT_STD else model.init_std,
    }


def model_options(job: Job) -> dict[str, Any]:
    shape, model = job.shape, hyperparameters(job)
    model.check_buildable("Megatron", _FEATURES)
    always, grouped = model.always, shape.kv_heads != shape.heads
    options = {
        # With tp above their number, Megatron still takes the model's own KV heads.
        "group-query-attention": grouped,
        "num-query-groups": shape.kv_heads if grouped else None,
        "normalization": "RMSNorm" if shape.gated else None,
        "norm-epsilon": model.epsilon,
        "apply-layernorm-1p": "centred_norms" in always,
        "add-qkv-bias": model.biased == ("qkv",),
        "qk-layernorm": shape.qk_norm,
        "attention-output-gate": any(each.gated for each in model.parts(SelfAttention)),
        "softmax-type": "learnable" if "sinks" in always else None,
    }
    if model.window:
        options["window-size"] = f"{model.window - 1},0"
        options["window-attn-skip-freq"] = None if all(model.windowed) else _pattern(model.windowed)
    if not all(model.rotated):
        options["no-rope-freq"] = _pattern(tuple(not each for each in model.rotated))
    options |= _positions(model) | _activation(model) | _recurrence(model) | _experts(model)
    if job.mtp_layers:
        refuse(
            (is_hybrid(job), "extra prediction layers are not exported for a Mamba hybrid"),
            (
                options.get("position-embedding-type") not in ("rope", "none"),
                "Megatron has no extra prediction layers under YaRN or learned positions",
            ),
            remedy="search again without --mtp-layers",
        )
    return shared_model_options(job) | options | {"mtp-num-layers": job.mtp_layers or None}


def is_hybrid(job: Job) -> bool:
    """Whether Megatron builds it from a pattern of single parts, in pretrain_hybrid.py."""
    return any(not each.delta_rule for each in hyperparameters(job).parts(Recurrent))


def hybrid_pattern(blocks: tuple[Block, ...]) -> str:
    def symbol(block: Block) -> str:
        if mlps := parts_of(block, FeedForward):
            return "E" if mlps[-1].experts > 1 else "-"
        return "M" if parts_of(block, Recurrent) else "*"

    return "".join(map(symbol, blocks))


def model_notes(job: Job) -> tuple[str, ...]:
    model = hyperparameters(job)
    rotary, usual = model.rotary or Rotary(), Rotary()
    betas = (rotary.beta_fast, rotary.beta_slow)
    return present(
        [
            job.model.model_type
            and "The transformers weights must first be converted for Megatron.",
            model.architecture.tower_parameters
            and "The flags build the language model alone, without its vision or audio tower.",
            bool(model.parts(LatentAttention))
            and betas != (usual.beta_fast, usual.beta_slow)
            and "Megatron has no flags for the YaRN betas of latent attention. To train from the "
            f"checkpoint, set beta_fast={betas[0]:g} and beta_slow={betas[1]:g} in its "
            "MLATransformerConfig.",
            any(each.selected for each in model.parts(LatentAttention))
            and "The sparse indexer is frozen. To train it, raise --dsa-indexer-loss-coeff.",
            bool(model.parts(Recurrent))
            and f"Its recurrent layers need the package "
            f"{'mamba-ssm' if is_hybrid(job) else 'flash-linear-attention'}.",
        ]
    )


def _positions(model: Hyperparameters) -> dict[str, Any]:
    if not model.rotary:
        return {} if model.shape.learned_positions else {"position-embedding-type": "none"}
    options: dict[str, Any] = {"position-embedding-type": "rope"}
    if latents := model.parts(LatentAttention):
        return options | _latent(model, latents[0], model.rotary)
    return options | _rotary(model.rotary)


def _latent(model: Hyperparameters, part: LatentAttention, rotary: Rotary) -> dict[str, Any]:
    refuse(
        (
            rotary.scaling not in (None, "yarn") or not rotary.truncate,
            f"Megatron's latent attention lacks the model's {rotary.scaling} rotary scaling",
        ),
        remedy=TRY_TRANSFORMERS,
    )
    options: dict[str, Any] = {
        "multi-latent-attention": True,
        "kv-channels": part.value_dim,
        "q-lora-rank": part.q_rank or None,
        "kv-lora-rank": part.kv_rank,
        "qk-head-dim": part.nope_dim,
        "qk-pos-emb-head-dim": part.rope_dim,
        "v-head-dim": part.value_dim,
        "qk-layernorm": True,
        "attention-latent-norm-epsilon": None
        if model.epsilon == _LATENT_EPSILON
        else _LATENT_EPSILON,
        "rotary-base": whole("rotary base", rotary.base),
        "rope-type": rotary.scaling or "rope",
    }
    if rotary.scaling:
        options["rotary-scaling-factor"] = plain(rotary.factor)
        if rotary.original_length != 4096:  # Megatron's default
            options["original-max-position-embeddings"] = rotary.original_length
        options["mscale"] = round(_mscale(rotary, rotary.score_mscale), 12)
        options["mscale-all-dim"] = rotary.score_mscale
    if part.selected:
        options |= {
            "experimental-attention-variant": "dsa",
            "dsa-indexer-n-heads": part.index_heads,
            "dsa-indexer-head-dim": part.index_dim,
            "dsa-indexer-topk": part.selected,
            "dsa-indexer-rope-interleaved": "interleaved_indexer" in model.always,
            "dsa-indexer-k-norm-epsilon": _LATENT_EPSILON,
            "dsa-indexer-loss-coeff": 0,
        }
    # Its fused rotation is for YaRN alone, and not for the indexer.
    return options | {"no-rope-fusion": not rotary.scaling or bool(part.selected)}


def _activation(model: Hyperparameters) -> dict[str, Any]:
    if "clamped_swiglu" in model.always:
        options = {"swiglu": False, "quick-geglu": True, "glu-linear-offset": 1}
        return options | {"activation-func-clamp-value": plain(model.swiglu_limit)}
    return {"swiglu": False, "squared-relu": True} if model.activation == "relu2" else {}


def _recurrence(model: Hyperparameters) -> dict[str, Any]:
    if not (parts := model.parts(Recurrent)):
        return {}
    part, blocks = parts[0], model.architecture.blocks
    if not part.delta_rule:
        refuse((part.kernel != 4, "Megatron's Mamba convolves 4 tokens"), remedy=TRY_TRANSFORMERS)
        return {
            "spec": _HYBRID_SPEC,
            "hybrid-layer-pattern": hybrid_pattern(blocks),
            "mamba-num-heads": part.heads,
            "mamba-head-dim": part.value_dim,
            "mamba-state-dim": part.key_dim,
            "mamba-num-groups": key_heads(part),
        }
    return {
        "experimental-attention-variant": "gated_delta_net",
        "linear-attention-freq": _pattern(tuple(bool(parts_of(b, Recurrent)) for b in blocks)),
        "linear-conv-kernel-dim": part.kernel,
        "linear-key-head-dim": part.key_dim,
        "linear-value-head-dim": part.value_dim,
        "linear-num-key-heads": key_heads(part),
        "linear-num-value-heads": part.heads,
    }


def plain(value: float) -> float:
    """A whole number without its point, as the flags of type int need it."""
    return int(value) if value == int(value) else value


def whole(what: str, value: float) -> int:
    if value != int(value):
        raise Refusal(f"Megatron takes a whole number as the {what}, not {value}", TRY_TRANSFORMERS)
    return int(value)


def _pattern(layers: tuple[bool, ...]) -> str:
    """A list expression with a 0 or a 1 for each layer, which Megatron evaluates."""
    count = len(layers)
    period = next(n for n in range(1, count + 1) if layers[:n] * (count // n) == layers)
    listed = f"[{','.join(str(int(each)) for each in layers[:period])}]"
    if period < count:
        return f"{listed}*{count // period}"
    runs = "+".join(f"[{int(each)}]*{len(list(run))}" for each, run in groupby(layers))
    return min(listed, runs, key=len)


def _rotary(rotary: Rotary) -> dict[str, Any]:
    options: dict[str, Any] = {"rotary-base": whole("rotary base", rotary.base)}
    if rotary.scaling == "linear":
        options["rotary-seq-len-interpolation-factor"] = whole("linear scaling", rotary.factor)
    elif rotary.scaling == "llama3":
        bands = (rotary.low_freq_factor, rotary.high_freq_factor, rotary.original_length)
        if bands != _LLAMA3_SCALING:
            raise Refusal(
                "Megatron's llama3 rotary scaling has low_freq_factor 1, high_freq_factor 4 and "
                "original_max_position_embeddings 8192 built in, and the model's differ",
                TRY_TRANSFORMERS,
            )
        options |= {"use-rope-scaling": True, "rope-scaling-factor": plain(rotary.factor)}
    elif rotary.scaling == "yarn":
        options |= _yarn(rotary)
    return options


def _mscale(rotary: Rotary, all_dim: float = 0.0) -> float:
    """Megatron derives the attention factor from --mscale, so this is that formula turned round."""
    refuse((rotary.factor <= 1, "Megatron's YaRN needs a factor above 1"), remedy=TRY_TRANSFORMERS)
    wanted = rotary.attention_factor * yarn_attention_factor(rotary.factor, all_dim)
    return (wanted - 1) / (yarn_attention_factor(rotary.factor) - 1)


def _yarn(rotary: Rotary) -> dict[str, Any]:
    mscale = _mscale(rotary)
    return {
        "position-embedding-type": "yarn",
        "rotary-scaling-factor": plain(rotary.factor),
        "yarn-original-max-position-embeddings": rotary.original_length,
        "yarn-beta-fast": plain(rotary.beta_fast),
        "yarn-beta-slow": plain(rotary.beta_slow),
        "no-yarn-correction-range-round-to-int": not rotary.truncate,
        "mscale": None if math.isclose(mscale, 1) else mscale,
    }


def _experts(model: Hyperparameters) -> dict[str, Any]:
    shape, router = model.shape, model.router
    if router is None:
        return {}
    options: dict[str, Any] = {
        "num-experts": shape.experts,
        "moe-ffn-hidden-size": shape.ffn_hidden,
        "moe-router-topk": shape.experts_per_token,
        # A softmax over the chosen experts alone is one over all of them, renormalised.
        "moe-router-pre-softmax": not router.renormalises,
        "moe-router-topk-scaling-factor": None if router.scale == 1 else router.scale,
        "moe-aux-loss-coeff": router.aux_loss or None,
        "moe-input-jitter-eps": router.jitter or None,
    }
    if router.groups > 1:
        options["moe-router-num-groups"] = router.groups
        options["moe-router-group-topk"] = router.groups_per_token
    if "sigmoid_router" in model.always:
        refuse(
            (not router.renormalises, "Megatron's sigmoid router always renormalises"),
            remedy=TRY_TRANSFORMERS,
        )
        options |= {"moe-router-score-function": "sigmoid", "moe-router-dtype": "fp32"}
        options["moe-router-enable-expert-bias"] = True
    for mlp in model.parts(FeedForward):
        if mlp.shared:
            options["moe-shared-expert-intermediate-size"] = mlp.width
            options["moe-shared-expert-gate"] = any(each.name == "router" for each in mlp.linears)
        elif mlp.experts == 1:
            options["ffn-hidden-size"] = mlp.width
    mlps = [parts_of(block, FeedForward) for block in model.architecture.blocks]
    routed = tuple(any(each.experts > 1 for each in parts) for parts in mlps)
    # A hybrid's pattern says where its experts are.
    return options | {"moe-layer-freq": _pattern(routed) if all(mlps) and not all(routed) else None}
