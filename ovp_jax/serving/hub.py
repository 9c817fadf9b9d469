"""Downloads a timm model from the Hugging Face hub."""

import re
from pathlib import Path

from ovp_jax.errors import InputError
from ovp_jax.serving.model_file import MODEL_FILE
from ovp_jax.serving.timm_config import CONFIG_FILE

HUB_NAME = re.compile(r"(?:hf[-_]hub:)?(?P<repository>\w[\w-]*/\w[\w.-]*)(?:@(?P<revision>[\w./-]+))?")


def download_model(repository: str, revision: str | None) -> Path:
    """Returns the cached safetensors file of `repository`, with its config.json in the same directory."""
    config_path = _download_file(repository, CONFIG_FILE, revision)
    return _download_file(repository, MODEL_FILE, config_path.parent.name)  # that commit's hash


def _download_file(repository: str, filename: str, revision: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.GatedRepoError:
        cause = "the repository is gated. Accept its terms on the hub, then run `hf auth login`."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "the repository does not exist, or is private and needs `hf auth login`."
    except errors.RevisionNotFoundError:
        cause = f"the repository has no revision {revision!r}."
    except errors.RemoteEntryNotFoundError:
        cause = f"the repository has no {filename}."
        if filename == MODEL_FILE:
            cause += " Pickled .bin and .pth weights are not loaded; convert them to safetensors."
    except Exception as error:  # the hub's errors share no base class with those of its HTTP library
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        cause = f"the download failed ({type(error).__name__}: {reason})."
    raise InputError(f"{repository} is not a local path, and on the Hugging Face hub {cause}")
