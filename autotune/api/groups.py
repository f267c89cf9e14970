"""The classes that declare each command's settings, in the groups that its help shows.

The flags, the typed keywords and docs/settings.md all follow from these lists.
"""

from dataclasses import dataclass

from autotune.specs.hardware.cluster import Cluster
from autotune.specs.inputs.settings import Setting, declared
from autotune.specs.models.shape import ModelName, Shape
from autotune.specs.settings import budget, criteria, job, running, serving, threads, training, tune
from autotune.specs.settings.training import Tracing


@dataclass(frozen=True)
class Group:
    title: str
    classes: tuple[type, ...]
    pinned: bool = False  # a search chooses these settings, unless it is given values for them
    compared: tuple[str, ...] = ()  # other settings of which a search takes a list

    @property
    def settings(self) -> dict[str, Setting]:
        return declared(*self.classes)

    def takes_list(self, setting: Setting) -> bool:
        return self.pinned or setting.name in self.compared


# A command's help lists these by name alone, so that the usual flags are easy to find.
RARE = {
    *declared(Shape, running.Slurm, training.Trials).keys() - {"launcher"},
    *declared(training.Software).keys() - {"fused_loss", "attention_kernel", "compile"},
    *("gpus_per_node", "node_memory_gib", "node_cores", "nvlink_domain", "network"),
    "memory_limit",
    *("attention", "lora_targets", "mtp_layers", "profile", "space"),
    *("dp", "tp_mode", "tp_depth", "virtual_stages", "stage_layers", "expert_tp", "accumulation"),
    *("dp_shard", "recompute_layers", "sequence_parallel"),
    *("longest_sample", "padding_free", "pad_to_multiple_of", "trained_parts", "reference"),
    *("generation_batch", "num_iterations", "max_completion_length", "generation"),
    *("vllm_tp", "vllm_sleep", "transformers_release"),
    *("storage", "timeout", "trial_timeout", "seed", "jobs"),
}
_PINS = "Pin a setting (--tp 2) or narrow it (--tp 1,2)"

MODEL = Group("Model", (ModelName, Shape))
HARDWARE = Group("Hardware", (Cluster,))
CLUSTERS = Group(
    "Hardware (a list compares clusters: --gpu h100,b200 --gpus 64,128)",
    HARDWARE.classes,
    compared=("gpu", "gpus", "instance"),
)
STUDY = Group("Study", (running.Study,))
SLURM = Group("Cluster", (running.Slurm,))
TRAINING_JOB = Group(
    "Training job",
    (training.Job, job.Profile),
    compared=("global_batch", "seq_len", "optimizer", "weight_bits", "mtp_layers"),
)
SERVING_JOB = Group("Serving", (serving.Job, serving.Synonyms, job.Profile))
SOFTWARE = Group("Software (a list is searched)", (training.Software,), pinned=True)
TRAINING_PINS = Group(_PINS, (training.Layout,), pinned=True)
SAMPLER = Group("Sampler", (running.OwnSampler,))
SCOPE = Group("Scope", (job.Scope,))
TOLERANCE = Group("Options", (criteria.Tolerance,))

COMMANDS = {
    "search": (
        MODEL,
        CLUSTERS,
        TRAINING_JOB,
        Group("Time and cost", (budget.Budget,)),
        SOFTWARE,
        TRAINING_PINS,
        SCOPE,
        STUDY,
        Group("Your present run", (job.Comparison, job.BaselineLog, job.Knobs)),
        Group(_PINS, (training.Loading,), pinned=True),
        Group("Trials", (Tracing, training.Trials)),
        SAMPLER,
        SLURM,
    ),
    "inference": (
        MODEL,
        CLUSTERS,
        SERVING_JOB,
        Group("Cost", (budget.Price, budget.Objective)),
        Group(_PINS, (serving.Layout,), pinned=True),
        SCOPE,
        STUDY,
        Group("Trials", (job.Comparison, serving.Trials)),
        SAMPLER,
        SLURM,
    ),
    "threads": (
        Group("Settings to try", (threads.ToTry,)),
        TOLERANCE,
        Group("Engine", (threads.EngineChoice,)),
        Group("Your own program", (threads.OwnProgram,)),
        MODEL,
        STUDY,
        SLURM,
    ),
    "tune": (Group("Keys of a space", (tune.SpaceKeys,)), TOLERANCE, STUDY, SAMPLER, SLURM),
    "suggest": (MODEL, HARDWARE, TRAINING_JOB, SOFTWARE, TRAINING_PINS, SCOPE),
    "estimate": (
        MODEL,
        HARDWARE,
        Group(TRAINING_JOB.title, TRAINING_JOB.classes),
        Group("Time and cost", (budget.Tokens, budget.Price)),
        Group("Software", (training.Software,)),
        Group("Layout", (training.Layout, Tracing)),
        SERVING_JOB,
        Group("Serving layout", (serving.Layout,)),
    ),
}

# The classes whose settings stand in each answer.
_TRAINING, _SERVING = (training.Job, training.Layout), (serving.Job, serving.Layout)
CONFIGS = {
    "search": (ModelName, Shape, Cluster, *_TRAINING),
    "inference": (ModelName, Shape, Cluster, *_SERVING),
    "estimate": (ModelName, Shape, Cluster, *_TRAINING, *_SERVING),
}
