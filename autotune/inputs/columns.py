"""The keys of a table's row, or of a config, that no prediction reads."""

LABELS = ("source", "sweep")
_OUTCOMES = (
    "status",
    "step_seconds",
    "peak_memory_gib",
    "memory_kind",
    "output_tokens_per_second",
    "ttft_ms",
    "tpot_ms",
)
# With these ignored, a row of measured runs or an earlier answer may be handed back whole.
IGNORED_KEYS = (*LABELS, *_OUTCOMES, "evidence")
