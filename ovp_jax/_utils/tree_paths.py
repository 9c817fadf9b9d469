"""Names for the leaves of a parameter tree."""

import jax


def format_path(path: tuple) -> str:
    """Returns a name such as "C1/Conv_0/kernel", without the `value` of a partitioned or NNX parameter."""
    is_boxed = path and path[-1] == jax.tree_util.GetAttrKey("value")
    return jax.tree_util.keystr(path[:-1] if is_boxed else path, simple=True, separator="/")


def get_leaf_name(path: tuple) -> str:
    return format_path(path).rpartition("/")[2]


def has_path_prefix(path: str, prefixes: tuple[str, ...]) -> bool:
    """Returns whether the formatted `path` is one of `prefixes`, or a descendant of one."""
    return any(f"{path}/".startswith(f"{prefix}/") for prefix in prefixes)
