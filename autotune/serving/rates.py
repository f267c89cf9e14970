"""The speeds that one engine reaches on one cluster: data-sheet figures times fitted constants."""

from dataclasses import dataclass

from autotune.hardware.constants import Constants
from autotune.hardware.links import LinkRates
from autotune.serving.job import Job

_MICRO = 1e-6
_FP32_SHARE_OF_PEAK = (
    1 / 16
)  # without tensor cores: 19.5 of 312 TFLOP/s on an A100, 67 of 989 on H100


@dataclass(frozen=True, kw_only=True, slots=True)
class Rates:
    """constants.yaml explains the constants behind each field."""

    memory_bytes_per_second: float
    weight_bytes_per_second: float
    kv_bytes_per_second: float
    layer_flops: float  # a second, in the weights' precision
    head_flops: float
    attention_flops: float
    activation_passes: float
    logit_passes: float
    layer_seconds: float
    eager_layer_seconds: float
    step_seconds: float
    sequence_seconds: float
    host_step_seconds: float
    host_sequence_seconds: float
    hand_over_seconds: float
    scattered_share: float
    first_token_passes: float
    burst_share: float
    runtime_gib: float
    links: LinkRates


def rates_for(job: Job, constants: Constants) -> Rates:
    gpu = job.cluster.gpu

    def of_gpu(name: str) -> float:
        return constants.get(name, gpu.generation)

    def of_engine(name: str) -> float:
        return constants.get(name, job.engine.name)

    bandwidth = gpu.memory_gb_per_second * 1e9 * of_gpu("memory_efficiency")
    peak = gpu.tflops * 1e12
    if job.precision == "fp32" and not job.on_cpu:
        peak *= _FP32_SHARE_OF_PEAK
    head_flops = peak * of_gpu("matmul_efficiency")
    layer_flops, weight_bandwidth = head_flops, bandwidth
    if job.precision == "fp8" and gpu.fp8_tflops:
        layer_flops = gpu.fp8_tflops * 1e12 * of_gpu("fp8_matmul_efficiency")
    elif job.precision in ("fp8", "int8", "int4"):
        layer_flops *= of_gpu("unpacking_efficiency")
        weight_bandwidth *= of_gpu("unpacking_efficiency")
    # The engines' own all-reduce kernels read their peers' memory, which takes a direct link.
    hop = of_gpu("library_hop_us") if gpu.link == "pcie" else of_engine("all_reduce_hop_us")
    return Rates(
        memory_bytes_per_second=bandwidth,
        weight_bytes_per_second=weight_bandwidth,
        kv_bytes_per_second=gpu.memory_gb_per_second * 1e9 * of_engine("kv_efficiency"),
        layer_flops=layer_flops * of_engine("matmul_factor"),
        head_flops=head_flops,
        attention_flops=peak * of_gpu("attention_efficiency"),
        activation_passes=of_engine("activation_passes"),
        logit_passes=of_engine("logit_passes"),
        layer_seconds=of_engine("layer_kernels") * of_gpu("kernel_us") * _MICRO,
        eager_layer_seconds=of_engine("eager_layer_us") * _MICRO,
        step_seconds=of_engine("step_us") * _MICRO,
        sequence_seconds=of_engine("sequence_us") * _MICRO,
        host_step_seconds=of_engine("host_step_us") * _MICRO,
        host_sequence_seconds=of_engine("host_sequence_us") * _MICRO,
        hand_over_seconds=of_engine("hand_over_us") * _MICRO,
        scattered_share=of_engine("scattered_share"),
        first_token_passes=of_engine("first_token_passes"),
        burst_share=of_engine("burst_share"),
        runtime_gib=0.0 if job.on_cpu else of_engine("runtime_gib"),
        links=LinkRates(
            link_efficiency=of_gpu("link_efficiency"),
            link_latency_seconds=hop * _MICRO,
            network_efficiency=of_gpu("network_efficiency"),
            network_latency_seconds=of_gpu("network_hop_us") * _MICRO,
        ),
    )
