"""Switches batch norms to and from `SyncBatchNorm`.

Only the class of each copied module changes, so all that the module holds stays as it was.
"""

import functools
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import ExtractionError
from ..support.models import M, clone

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class BatchNorm(_BatchNorm):
    """Batch norm for inputs of any rank, as `SyncBatchNorm` is."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def convert_sync_batchnorm(model: M, process_group: Any = None) -> M:
    """A copy of the model whose batch norms share their statistics between processes."""
    result = clone(model)
    for path, module in result.named_modules():
        if isinstance(module, _BatchNorm) and not isinstance(module, nn.SyncBatchNorm):
            vars(module).update(process_group=process_group, _unsynced=type(module))
            module.__class__ = _synced(type(module), path)
    return result


def revert_sync_batchnorm(model: M) -> M:
    """A copy with ordinary batch norms. Those that we converted get their class back."""
    result = clone(model)
    for path, module in result.named_modules():
        if isinstance(module, nn.SyncBatchNorm):
            del module.process_group
            module.__class__ = vars(module).pop("_unsynced", None) or _unsynced(type(module), path)
    return result


def _synced(kind: Any, path: str) -> type:
    if kind in (*_PLAIN, BatchNorm):
        return nn.SyncBatchNorm
    if _is_timm(kind, "BatchNormAct2d"):
        from timm.layers import SyncBatchNormAct

        return SyncBatchNormAct
    if issubclass(kind, nn.modules.lazy.LazyModuleMixin):
        raise ExtractionError(f"{path!r} is uninitialised. Run the model once, and then convert.")
    if kind.forward is not _BatchNorm.forward and "forward" not in kind.forward.__code__.co_names:
        raise ExtractionError(
            f"{path!r} is a {kind.__name__}, which computes its batch norm itself, so that it "
            "cannot be synchronised. Make it call super().forward()."
        )
    return _blend(kind)


def _unsynced(kind: Any, path: str) -> type:
    if _is_timm(kind, "SyncBatchNormAct"):
        from timm.layers import BatchNormAct2d

        return BatchNormAct2d
    if kind.forward is not nn.SyncBatchNorm.forward:
        raise ExtractionError(
            f"{path!r} is a {kind.__name__}, whose own forward() would be lost. Derive it from "
            "BatchNorm1d, 2d or 3d, and use convert_sync_batchnorm for training."
        )
    return BatchNorm


def _is_timm(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.startswith("timm.")


@functools.cache
def _blend(kind: type) -> type:
    """A subclass of `kind` in which `super().forward` is that of `SyncBatchNorm`."""

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _blank, (kind,), vars(self)

    return type(f"Sync{kind.__name__}", (kind, nn.SyncBatchNorm), {"__reduce_ex__": reduce})


def _blank(kind: type) -> Any:
    return object.__new__(_blend(kind))
