"""A second device for machines without a GPU. `pytest --second-device` runs the tests on it.

Its memory is the host's, but like CUDA it refuses to mix with CPU tensors. So it shows a tensor
left in the wrong place, and nothing about speed, streams, CUDA graphs or NCCL. Registering it
changes torch for the whole process. With `NO_FLOAT64=1` it also lacks that type, as MPS does.
"""

import contextlib
import functools
import types
from pathlib import Path

import torch
from torch.utils import cpp_extension

NAME = "second"


def whole_storage(tensor, storage):
    return tensor.set_(storage, 0, (storage.nbytes() // tensor.itemsize,), (1,))


@functools.cache
def register():
    """Returns the library, which must stay alive. The first run compiles for a minute."""
    source = Path(__file__).with_name("backend.cpp")
    cpp_extension.load("second_device", [str(source)], ["-O0", "-w"], is_python_module=False)
    torch.utils.rename_privateuse1_backend(NAME)
    module = types.ModuleType(f"torch.{NAME}")
    answers = {
        "is_available": True,
        "is_initialized": True,
        "_is_in_bad_fork": False,
        "device_count": 1,
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "get_amp_supported_dtype": [torch.float16],
        "get_rng_state": torch.zeros(1),
        "set_rng_state": None,
        "manual_seed_all": None,
    }
    for name, answer in answers.items():
        setattr(module, name, lambda *_, answer=answer, **__: answer)
    module._utils = types.SimpleNamespace(_get_device_index=module.current_device)
    torch._register_device_module(NAME, module)
    library = torch.library.Library("aten", "IMPL")
    library.impl("set_.source_Storage", whole_storage, "PrivateUse1")
    return library
