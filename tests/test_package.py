"""The package's layout, and the private parts of torch that it leans on."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch import nn

import subgraph_extract as se

PACKAGE = Path(se.__file__).parent
# Each may import only from the lines above it.
ORDER = [
    ["errors"],
    ["released"],
    ["support"],
    ["report"],
    ["ir"],
    ["frontends"],
    ["extract"],
    ["analysis"],
    ["deploy"],
    ["optimize", "speed"],
    ["nncf", "cli"],
    ["__init__", "__main__"],
]
LEVELS = {name: level for level, line in enumerate(ORDER) for name in line}


def sources():
    """Each file's top-level part, and its syntax tree."""
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        yield parts, list(ast.walk(ast.parse(path.read_text())))


def test_imports_only_go_upwards():
    for parts, nodes in sources():
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.level >= len(parts):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    assert LEVELS[name.partition(".")[0]] < LEVELS[parts[0]], (parts, name)


def test_there_are_at_most_ten_folders():
    assert len({path.parent for path in PACKAGE.rglob("*.py")} - {PACKAGE}) <= 10


def test_no_part_uses_the_private_names_of_another():
    defined, used = defaultdict(set), defaultdict(set)
    for (part, *_), nodes in sources():
        for node in nodes:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(part)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                defined[node.target.id].add(part)
            elif isinstance(node, ast.Attribute):
                is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
                (defined if is_own else used)[node.attr].add(part)
            elif isinstance(node, ast.ImportFrom) and node.level:
                assert not any(alias.name.startswith("_") for alias in node.names), part
    private = {name for name in defined if re.match("_[^_]", name)} - set(dir(nn.Module()))
    assert not {name: used[name] for name in private if used[name] - defined[name]}


def test_every_public_name_loads_and_only_export_needs_onnx():
    code = (
        "import sys, subgraph_extract as se\n"
        "EXPORTING = 'export_onnx', 'verify_onnx', 'quantize', 'retarget', 'recover', 'ship'\n"
        "[getattr(se, name) for name in se.__all__ if name not in EXPORTING]\n"
        "assert not {'nncf', 'onnx'} & set(sys.modules)\n"
        "se.export_onnx"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)


def test_a_modules_call_can_be_taken_over_without_hooks():
    module = nn.ReLU()
    vars(module)["_compiled_call_impl"] = lambda x: ("seen", module._call_impl(x))
    assert module(torch.tensor(-1)) == ("seen", 0)


def test_forward_gradients_are_off_only_inside_an_autograd_function():
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(torch._C._is_fwd_grad_enabled())

    with torch.no_grad():
        assert torch._C._is_fwd_grad_enabled() and not Probe.apply(torch.ones(1))


def test_schemas_say_what_is_written_and_what_is_a_view():
    assert torch.ops.aten.add_.Tensor._schema.arguments[0].alias_info.is_write
    assert not torch.ops.aten.view.default._schema.returns[0].alias_info.is_write


def test_a_parameter_subclass_can_be_made_without_its_constructor():
    assert type(torch.Tensor._make_subclass(nn.Parameter, torch.ones(1), False)) is nn.Parameter


def test_a_function_mode_can_be_paused():
    class Refuses(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, *args):
            raise AssertionError

    with Refuses(), torch._C.DisableTorchFunction():
        assert torch.ones(1).item() == 1


def test_cublas_workspaces_can_be_cleared():
    stubs = Path(torch.__file__).with_name("_C") / "__init__.pyi"
    assert "def _cuda_clearCublasWorkspaces()" in stubs.read_text()


def test_assert_async_raises():
    with pytest.raises(RuntimeError, match="message"):
        torch._assert_async(torch.tensor(False), "message")
