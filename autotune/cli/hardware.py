"""`autotune hardware`."""

from autotune.cli.options import Json


def command(as_json: Json = False) -> None:
    """Show what this machine has, and the GPUs and cloud instances that are known.

    Example: autotune hardware
    """
    from autotune.api.hardware import hardware
    from autotune.cli.terminal import heading, open_console, print_json, print_table

    found = hardware()
    if as_json:
        print_json(found)
        return
    console, here = open_console(), found["detected"]
    gpus = f"{len(here['gpus'])} GPUs" if here["gpus"] else "no NVIDIA GPU"
    console.print(f"This machine: {here['cores']} cores, {here['memory_gib']:g} GiB of RAM, {gpus}")
    if here["gpus"]:
        devices = [
            (
                gpu["name"],
                gpu["gpu"]
                or ("display card, unused" if gpu["display"] else "not in the catalogue"),
                f"{gpu['memory_gib']:.1f}",
                f"{gpu['used_gib']:.1f}" + " (busy)" * gpu["busy"],
                str(gpu["nvlink_peers"]),
            )
            for gpu in here["gpus"]
        ]
        print_table(
            console, ("device", "--gpu", "GiB", "in use", "NVLink peers"), devices, left=(0, 1)
        )
    heading(console, "Catalogue (data-sheet figures: dense, and one way)")
    rows = [
        (
            gpu["name"],
            f"{gpu['memory_gib']:.0f}",
            f"{gpu['tflops']:.0f}",
            f"{gpu['fp8_tflops']:.0f}" if gpu["fp8_tflops"] else "-",
            f"{gpu['fp4_tflops']:.0f}" if gpu["fp4_tflops"] else "-",
            f"{gpu['memory_gb_per_second']:.0f}",
            gpu["link"],
            f"{gpu['link_gb_per_second']:.0f}",
        )
        for gpu in found["catalogue"]
    ]
    columns = ("--gpu", "GiB", "16-bit\nTFLOP/s", "fp8", "fp4", "memory\nGB/s", "link", "GB/s")
    print_table(console, columns, rows, left=(0, 6))
    heading(console, "Apple's chips, for llama.cpp")
    console.print(", ".join(found["apple_chips"]))
    heading(console, "Cloud instances")
    machines = [
        (
            each["name"],
            f"{each['gpus_per_node']} x {each['gpu']}",
            each["network"],
            *(str(each[key]) for key in ("inter_node_gbps", "node_memory_gib", "node_cores")),
        )
        for each in found["instances"]
    ]
    titles = ("--instance", "GPUs", "network", "Gbit/s", "RAM GiB", "cores")
    print_table(console, titles, machines, left=(0, 1, 2))
