"""The flags with which Megatron-LM builds the model. Checked against megatron-core 0.21.0."""

import math
from typing import Any

from autotune.frameworks.hyperparameters import (
    UNPORTED,
    USUAL_INIT_STD,
    Hyperparameters,
    hyperparameters,
)
from autotune.frameworks.rotary import Rotary, yarn_attention_factor
from autotune.launch.export import Refusal, refuse
from autotune.settings.training import Job

# The features of a model that Megatron-DeepSpeed, its fork, also builds.
SHARED_FEATURES = (
    *("epsilon", "gelu", "rotary_base", "rotary_fraction"),
    *("attention_dropout", "hidden_dropout", "qkv_output_MLP_bias"),
)
_FEATURES = (
    *SHARED_FEATURES,
    *("linear_scaling", "llama3_scaling", "yarn_scaling", "unrotated_layers"),
    *("qkv_bias", "qk_norm", "window", "some_windows", "raw_scores", "aux_loss", "jitter"),
)
_LLAMA3_SCALING = (1, 4, 8192)  # fixed in RotaryEmbedding._apply_scaling


def shared_model_options(job: Job) -> dict[str, Any]:
    """Those that Megatron-DeepSpeed spells in the same way."""
    shape, model = job.shape, hyperparameters(job)
    dropout, rotary = model.dropout, model.rotary
    # Megatron's fused kernel for the bias and the GELU is its only tanh approximation.
    if model.config and model.activation == "gelu_tanh" and "MLP" not in model.biased:
        raise Refusal("Megatron has the model's tanh GELU only together with biases", UNPORTED)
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
    grouped = shape.kv_heads != shape.heads
    options = {
        # With tp above their number, Megatron still takes the model's own KV heads.
        "group-query-attention": grouped,
        "num-query-groups": shape.kv_heads if grouped else None,
        "normalization": "RMSNorm" if shape.gated else None,
        "norm-epsilon": model.epsilon,
        "add-qkv-bias": model.biased == ("qkv",),
        "qk-layernorm": shape.qk_norm,
    }
    if model.window:
        options["window-size"] = f"{model.window - 1},0"
        options["window-attn-skip-freq"] = None if all(model.windowed) else _pattern(model.windowed)
    if model.rotary:
        options |= {"position-embedding-type": "rope"} | _rotary(model.rotary)
    if not all(model.rotated):
        options["no-rope-freq"] = _pattern(tuple(not each for each in model.rotated))
    return shared_model_options(job) | options | _experts(model)


def plain(value: float) -> float:
    """A whole number without its point, as the flags of type int need it."""
    return int(value) if value == int(value) else value


def whole(what: str, value: float) -> int:
    if value != int(value):
        raise Refusal(f"Megatron takes a whole number as the {what}, not {value}", UNPORTED)
    return int(value)


def _pattern(layers: tuple[bool, ...]) -> str:
    return f"[{','.join(str(int(each)) for each in layers)}]"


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
                UNPORTED,
            )
        options |= {"use-rope-scaling": True, "rope-scaling-factor": plain(rotary.factor)}
    elif rotary.scaling == "yarn":
        options |= _yarn(rotary)
    return options


def _yarn(rotary: Rotary) -> dict[str, Any]:
    refuse((rotary.factor <= 1, "Megatron's YaRN needs a factor above 1"), remedy=UNPORTED)
    # Megatron derives the attention factor from --mscale, so this is that formula turned round.
    mscale = (rotary.attention_factor - 1) / (yarn_attention_factor(rotary.factor) - 1)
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
    return {
        "num-experts": shape.experts,
        "moe-ffn-hidden-size": shape.ffn_hidden,
        "moe-router-topk": shape.experts_per_token,
        # A softmax over the chosen experts alone is one over all of them, renormalised.
        "moe-router-pre-softmax": not router.renormalises,
        "moe-aux-loss-coeff": router.aux_loss or None,
        "moe-input-jitter-eps": router.jitter or None,
    }
