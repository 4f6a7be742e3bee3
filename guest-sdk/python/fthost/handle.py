"""The lifetime of something that the host holds for the experiment."""

from typing import Any, Generic, Self, TypeVar

from wit_world.imports import runs, training

from .arguments import unexpected
from .errors import invalid

Resource = TypeVar("Resource", runs.Run, training.Trainer)


class Handle(Generic[Resource]):
    """Closed at the end of a `with` block, by `close`, or when nothing refers to it any more."""

    def __init__(self, resource: Resource) -> None:
        if not isinstance(resource, runs.Run | training.Trainer):
            raise unexpected("the handle", resource, "a call of Run.start(config) or Trainer.open(config)")
        self._resource: Resource = resource

    @property
    def closed(self) -> bool:
        # componentize-py adds the finalizer, which its stubs leave out. It is spent however the resource is dropped.
        resource: Any = self._resource
        return not resource.finalizer.alive

    def close(self) -> None:
        """Gives its memory back. Closing twice is harmless."""
        if not self.closed:
            self._resource.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _live(self) -> Resource:
        if self.closed:
            raise invalid(f"this {type(self).__name__} is closed; use it inside its `with` block", reason="closed")
        return self._resource
