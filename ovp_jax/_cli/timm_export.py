"""The export command for `--format timm`, whose output is a directory."""

from pathlib import Path

from ovp_jax._utils.outputs import check_output, write_output
from ovp_jax._utils.terminal import escape_control_characters
from ovp_jax.errors import InputError
from ovp_jax.serving import load_model
from ovp_jax.serving.formats.timm_format import serialize_checkpoint
from ovp_jax.serving.model_file import MODEL_FILE


def export_timm_checkpoint(path: Path, model: str | None, output_directory: Path, force: bool) -> None:
    """Writes the model at `path` to `output_directory`, once none of its files would replace a user's."""
    if not output_directory.parent.is_dir() or (output_directory.exists() and not output_directory.is_dir()):
        raise InputError(
            f"Cannot write {output_directory}: with --format timm, --output must be a directory "
            "whose parent exists."
        )
    if (output_directory / MODEL_FILE).resolve() in (path.resolve(), (path / MODEL_FILE).resolve()):
        raise InputError(
            f"--output {output_directory} would replace the model file. Choose another directory."
        )
    contents = serialize_checkpoint(load_model(path, model))
    output_directory.mkdir(exist_ok=True)
    for name in contents:
        check_output(output_directory / name, Path(name).suffix, force)
    for name, content in contents.items():
        write_output(output_directory / name, content, force=force)
    size = f"{sum(map(len, contents.values())) / 1e6:,.1f} MB"
    usage = f"timm.create_model({f'local-dir:{output_directory}'!r}, pretrained=True)"
    print(escape_control_characters(f"Wrote {output_directory} (timm, {size}). Load it with {usage}."))
