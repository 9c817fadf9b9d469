"""The optimizer state of `factorize_optimizer`."""

from typing import Any, NamedTuple

import optax
from jaxtyping import Array

TREE_UTILITIES_HINT = "Use optax.tree.get(state, name) and optax.tree.set(state, name=value)."


class _FactorStateFields(NamedTuple):
    inner: optax.OptState
    steps: Array
    factored: dict[str, Any]  # by the kernel's path


class FactorState(_FactorStateFields):
    """The state of `factorize_optimizer`. Its field names are checkpoint keys.

    Indexing, and reading or replacing any other field, are forwarded to `inner`, so that code written for
    the wrapped optimizer's state, such as `state[1].hyperparams`, keeps working.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        self._check_inner_field(name)
        return getattr(self.inner, name)

    @property
    def count(self) -> Any:  # type: ignore[override]
        """The `count` field of `inner`, which `tuple.count` would hide from `__getattr__`."""
        return self.__getattr__("count")

    def __getitem__(self, index: Any) -> Any:
        return self.inner[index]  # type: ignore[index]

    def _replace(self, **changes: Any) -> "FactorState":  # type: ignore[override]
        fields = {name: changes.pop(name, value) for name, value in self._asdict().items()}
        for name in changes:
            self._check_inner_field(name)
        if changes:
            fields["inner"] = fields["inner"]._replace(**changes)
        return FactorState(**fields)

    def _check_inner_field(self, name: str) -> None:
        if name not in getattr(self.inner, "_fields", ()):
            raise AttributeError(
                f"The optimizer state has no top-level field {name!r}. {TREE_UTILITIES_HINT}"
            )
