"""What one framework reaches on one cluster: data-sheet figures times the constants."""

from dataclasses import dataclass
from functools import lru_cache

from autotune.hardware.constants import Constants
from autotune.hardware.links import LinkRates
from autotune.training.frameworks import kernels_of
from autotune.training.job import Job

# Without tensor cores: 19.5 of an A100's 312 TFLOP/s, 67 of an H100's 989, 15.7 of a V100's 125.
_PLAIN_CORE_SHARE = {"volta": 1 / 8, "turing": 1 / 8, "ada": 1 / 4, "cdna3": 1 / 8, "cpu": 1.0}
_USUAL_PLAIN_CORE_SHARE = 1 / 16
_MOST_OF_PEAK = 0.95


@dataclass(frozen=True, kw_only=True, slots=True, eq=False)
class Rates:
    """constants.yaml explains the constants behind each field."""

    flops: float  # a second, of a large matmul
    layer_flops: float  # the same in the layers, which may run in fp8
    unaligned_flops: float
    tail_tiles: float
    ramp_depth: float
    attention_flops: float
    attention_ramp_tokens: float
    bytes_per_second: float
    traffic_factor: float
    score_traffic_factor: float
    loss_traffic_factor: float
    summing_traffic_factor: float
    update_traffic_factor: float
    launch_seconds: float
    launch_jitter: float
    collective_call_seconds: float
    links: LinkRates
    exposed_reduction: float
    exposed_send: float
    exposed_exchange: float
    straggling: float
    step_overhead_seconds: float
    pcie_bytes_per_second: float
    host_thread_parameters_per_second: float
    host_node_parameters_per_second: float
    context_gib: float
    group_gib: float
    fragmentation: float
    rounding: float
    thrashing: float
    cached_passing: float
    cached_share: float
    process_gib: float
    host_slack: float
    gpu_fill: float


def peak_flops(job: Job) -> float:
    """Of one GPU in the job's precision. MFU is always taken against the 16-bit figure."""
    gpu = job.cluster.gpu
    if job.precision == "fp32":
        return gpu.tflops * 1e12 * _PLAIN_CORE_SHARE.get(gpu.generation, _USUAL_PLAIN_CORE_SHARE)
    return (gpu.fp8_tflops if job.precision == "fp8" and gpu.fp8_tflops else gpu.tflops) * 1e12


def _reachable(job: Job, share_of_peak: float) -> float:
    return share_of_peak if job.on_cpu else min(share_of_peak, _MOST_OF_PEAK)


@lru_cache(maxsize=64)
def rates_for(job: Job, framework: str, constants: Constants) -> Rates:
    gpu = job.cluster.gpu

    def of_gpu(name: str) -> float:
        return constants.get(name, gpu.generation)

    def of_framework(name: str) -> float:
        return constants.get(name, framework)

    def of_kernels(name: str) -> float:
        return constants.get(name, kernels_of(job, framework))

    fp8 = job.precision == "fp8"
    peak = gpu.tflops * 1e12 if fp8 else peak_flops(job)
    kernel = 1.0 if job.on_cpu else of_kernels("matmul_kernel_factor")
    flops = peak * _reachable(job, kernel * of_gpu("matmul_efficiency"))
    plain = gpu.tflops * 1e12 * _PLAIN_CORE_SHARE.get(gpu.generation, _USUAL_PLAIN_CORE_SHARE)
    attention = of_gpu("attention_efficiency")
    attention *= 1.0 if job.on_cpu else of_kernels("attention_kernel_factor")
    return Rates(
        flops=flops,
        layer_flops=peak_flops(job) * kernel * of_gpu("fp8_efficiency") if fp8 else flops,
        unaligned_flops=min(flops, plain),
        tail_tiles=of_gpu("matmul_tail_waves") * gpu.multiprocessors,
        ramp_depth=of_gpu("matmul_ramp_depth"),
        attention_flops=peak * _reachable(job, attention),
        attention_ramp_tokens=0.0 if job.on_cpu else of_gpu("attention_ramp_tokens"),
        bytes_per_second=gpu.memory_gb_per_second * 1e9 * of_gpu("memory_efficiency"),
        traffic_factor=of_kernels("traffic_factor"),
        score_traffic_factor=of_gpu("score_traffic_factor"),
        loss_traffic_factor=of_kernels("loss_traffic_factor"),
        update_traffic_factor=of_gpu("update_traffic_factor"),
        launch_jitter=of_gpu("launch_jitter"),
        summing_traffic_factor=of_framework("summing_traffic_factor"),
        launch_seconds=of_kernels("launch_us") * 1e-6,
        collective_call_seconds=of_framework("collective_call_us") * 1e-6,
        links=LinkRates(
            link_efficiency=of_gpu("link_efficiency"),
            link_latency_seconds=of_gpu("link_hop_us") * 1e-6,
            network_efficiency=of_gpu("network_efficiency"),
            network_latency_seconds=of_gpu("network_hop_us") * 1e-6,
        ),
        # CPU ranks communicate on the cores that compute, so nothing is hidden.
        exposed_reduction=1.0 if job.on_cpu else of_framework("exposed_reduction"),
        exposed_send=of_framework("exposed_send"),
        exposed_exchange=1.0 if job.on_cpu else of_gpu("exposed_exchange"),
        straggling=of_gpu("straggling"),
        step_overhead_seconds=of_framework("step_overhead_ms") * 1e-3,
        pcie_bytes_per_second=gpu.pcie_gb_per_second * 1e9 * of_gpu("pcie_efficiency"),
        host_thread_parameters_per_second=of_gpu("host_adam_thread_rate") * 1e9,
        host_node_parameters_per_second=of_framework("host_adam_node_rate") * 1e9,
        context_gib=of_gpu("context_gib"),
        group_gib=of_gpu("group_gib"),
        rounding=of_gpu("rounding"),
        thrashing=of_framework("thrashing"),
        fragmentation=of_gpu("fragmentation"),
        # malloc hands large blocks straight back.
        cached_passing=0.0 if job.on_cpu else of_framework("cached_passing"),
        cached_share=0.0 if job.on_cpu else of_framework("cached_share"),
        process_gib=of_gpu("process_gib"),
        host_slack=of_gpu("host_slack"),
        gpu_fill=of_gpu("gpu_fill"),
    )
