"""The entry point of `python -m ovp_jax.export`."""

from ovp_jax.__main__ import launch_command

if __name__ == "__main__":
    launch_command("export")
