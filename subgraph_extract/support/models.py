"""Facts about the modules that users hand in: wrappers, paths, devices and copies."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import ExtractionError

M = TypeVar("M", bound=nn.Module)
NNCF_HOOKS = "__nncf_hooks"
EXAMPLE = "_example_specs"
"""The attribute in which a model that we made has the shapes of its inputs."""
_REPORTS = ("calibration_report", "recovery_report", "retarget_report")
_WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "AveragedModel": "module",
    "OptimizedModule": "_orig_mod",
}


def is_a(value: object, name: str) -> bool:
    """`isinstance` by the class's name, which needs no import and fits each toolkit's copy."""
    return name in _class_names(type(value))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def is_builtin(kind: type | str) -> bool:
    name = kind if isinstance(kind, str) else kind.__module__
    return name.startswith(("torch.nn.", "torch.ao.nn.")) and "container" not in name


def as_module(model: Any) -> nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    if is_a(model, "GraphModelWrapper"):
        return model.model
    if not isinstance(model, nn.Module):
        raise ExtractionError(
            f"Expected an nn.Module, an ExportedProgram or a Graph, not a {type(model).__name__}. "
            "If it is a state_dict, load it into its model first."
        )
    return model


def inner_module(module: nn.Module) -> nn.Module | None:
    """What a wrapper that computes nothing itself holds."""
    for name in _WRAPPERS.keys() & _class_names(type(module)):  # type: ignore[arg-type]
        return module._modules[_WRAPPERS[name]]
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := inner_module(module)) is not None:
        module = inner
    return module


def named_modules(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module once, parents first, under the path that it has without wrappers."""
    seen, pending = set(), [(prefix, root)]
    while pending:
        path, module = pending.pop()
        if module not in seen:
            seen.add(module)
            yield path, module
            inner = inner_module(module)
            for name, child in reversed(list(module._modules.items())):
                if child is not None:
                    pending.append(
                        (path if child is inner else f"{path}.{name}".lstrip("."), child)
                    )


def modules_by_path(root: nn.Module) -> dict[str, nn.Module]:
    """Where a wrapper and what it holds have one path, the wrapper."""
    return dict(reversed(list(named_modules(root))))


def wrappers_in(root: nn.Module) -> set[str]:
    """Their full paths."""
    return {path for path, module in root.named_modules() if inner_module(module)}


def plain_path(path: str, wrappers: Collection[str] | None = None) -> str:
    """A module's or tensor's path without the parts that wrappers add.

    Where the paths of the `wrappers` are not known, every part that one could have added goes.
    """
    parts = path.split(".")

    def is_added(position: int) -> bool:
        in_wrapper = wrappers is None or ".".join(parts[:position]) in wrappers
        return in_wrapper and parts[position] in _WRAPPERS.values()

    return ".".join(part for position, part in enumerate(parts) if not is_added(position))


def device_of(model: nn.Module) -> torch.device | None:
    """The device of the model's first parameter or buffer."""
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), None)


def clone(model: M) -> M:
    """A deep copy, also of a pruned or weight-normed model, whose weight is not a leaf tensor."""
    if not isinstance(model, nn.Module):
        raise ExtractionError(f"Expected an nn.Module, not a {type(model).__name__}.")
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    try:
        return copy.deepcopy(model, memo)
    except Exception as error:
        raise ExtractionError(
            f"The model cannot be copied ({error}). Remove the attribute that prevents it."
        ) from error


def copy_of(model: M) -> M:
    """A clone to be changed, without the reports that would then be untrue of it."""
    result = clone(model)
    for name in _REPORTS:
        vars(result).pop(name, None)
    return result


def owner_of(root: nn.Module, path: str, kind: type[nn.Module] = nn.Module) -> tuple[Any, str]:
    """What holds the attribute at `path`, and its name there. Missing modules are of `kind`."""
    *parents, name = path.split(".")
    owner = root
    for part in parents:
        if not isinstance(owner, nn.Module):
            break
        if not hasattr(owner, part):
            owner.add_module(part, kind())
        owner = getattr(owner, part)
    return owner, name


def set_eval(modules: list[nn.Module]) -> None:
    """As `.eval()`, also for exported modules, which refuse that."""
    training = [module for module in modules if module.training]
    for module in training:
        if type(module).train is not nn.Module.train and not inner_module(module):
            with contextlib.suppress(NotImplementedError):
                if module.training:
                    type(module).train(module, False)  # It may merge weights, as LoRA's does.
    for module in training:
        vars(module)["training"] = False


def drop_engine(module: nn.Module) -> None:
    """Makes a copy of an accelerated module run its own code."""
    if vars(module).pop("_dispatcher", None):
        del vars(module)["_compiled_call_impl"]


def is_wrapped_by_nncf(model: nn.Module) -> bool:
    """A region that was cut from such a model holds its hooks' tensors, but is not wrapped."""
    model = unwrap(model)
    return is_a(model.forward, "ForwardWithHooks") or is_a(model, "NNCFNetwork")
