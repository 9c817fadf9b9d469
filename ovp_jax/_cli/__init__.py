"""The commands, their argument parsing, and how they exit."""
