"""Fetch a model's config files, and nothing else, from the Hugging Face Hub."""

from autotune.errors import InvalidInput


def download_config(name: str, preset: str | None) -> str:
    """The path of the cached file. `preset` is the one to suggest if the Hub says no."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(name, "config.json")
    except errors.GatedRepoError:
        cause = f"{name} is gated. Accept its licence on huggingface.co and run `hf auth login`."
    except errors.RepositoryNotFoundError:
        cause = (
            f"{name} is not a file here, and the Hub does not show a model of that name. "
            "If it is private or gated, run `hf auth login`."
        )
    except errors.HFValidationError:
        cause = f"{name} is neither a file nor a valid Hub name."
    except errors.RemoteEntryNotFoundError:
        cause = f"The Hub has no config.json for {name}."
    except OSError as error:  # the Hub client's other errors, offline mode among them
        detail = str(error).strip().splitlines()[0].split(". ")[0]
        cause = (
            f"Cannot fetch {name} from the Hub ({detail}). "
            "If it is gated, run `hf auth login`; or give the path of its config.json."
        )
    raise InvalidInput(f"{cause} The preset --model {preset} needs no login." if preset else cause)


def download_quant_config(name: str) -> str | None:
    """The path of the hf_quant_config.json that NVIDIA's quantised checkpoints have, if any."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(name, "hf_quant_config.json")
    except (errors.EntryNotFoundError, OSError):
        return None
