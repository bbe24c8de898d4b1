"""How a slice appears in object checkpoints and SavedModels."""

from __future__ import annotations

import functools
from typing import Any

from tf_sparse_ops._private import patches, trackables
from tf_sparse_ops._variables.core import SliceCore


class SavesNothing(SliceCore):
    """Makes a slice a node of checkpoints and SavedModels that holds no value.

    One edge leads to the parent. The other leads to an empty node and is named after the region.
    Restoring asks for the saved name before any tensor is written, which is where another region's
    state is refused.
    """

    _EDGE = "region_"
    _LINK = "slice_"

    def _link_from_parent(self) -> None:
        """Without this, v1 and legacy optimizers drop the slots of a slice that nothing tracks."""
        if self._moving is None and self._selection.original is None:
            patches.link_weakly(self.parent, f"{self._LINK}{self._digest}_", self)

    def _trackable_children(self, save_type: str | None = None, **kwargs: Any) -> dict[str, Any]:
        return {"parent": self.parent, self._EDGE + self._digest: self._empty_node}

    @functools.cached_property
    def _empty_node(self) -> trackables.AutoTrackable:
        return trackables.AutoTrackable()

    def _other_region(self) -> ValueError:
        return ValueError(
            f"The checkpoint was saved for another region than that of {self.name}, so its "
            "optimizer state does not fit. Make the same slice, or restore the parent alone."
        )

    def _refuse_state_of_other_regions(self) -> None:
        """Raises before a step if a restore brought the slots of a slice that this one replaces.

        The restore itself cannot notice where no edge leads from the optimizer to the slice.
        """
        if self._moving is not None or not trackables.has_absent_dependencies(self.parent):
            return
        for name, has_slots, restored in trackables.absent_dependencies(self.parent, self):
            if name.startswith(self._LINK):
                digest = name.split("_")[1]  # Keras names a slice's slots after its digest.
                if has_slots or any(digest in variable for variable in restored):
                    raise self._other_region()

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        if name.startswith(self._EDGE) and name != self._EDGE + self._digest:
            raise self._other_region()
        return self._trackable_children().get(name)

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        return {}

    def _export_to_saved_model_graph(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        trackables.write_plain_object(proto)
