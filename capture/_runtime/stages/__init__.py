"""The stages that drained records pass on their way to the transport.

To add one, put a module in this folder with a subclass of `Stage`.
"""

from __future__ import annotations

import importlib
import pkgutil

from capture._runtime.stages.stage import Stage, StageContext


def create_stages(context: StageContext) -> list[Stage]:
    """Those that the session's options call for, in their order."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    kinds = sorted(Stage.__subclasses__(), key=lambda kind: kind.order)
    return [kind(context) for kind in kinds if kind.is_needed(context)]
