"""The flags, and how they combine with a config file."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from ..analysis import TASKS
from ..deploy.runtimes import NAMES as RUNTIMES
from ..deploy.runtimes import PROCESSORS
from ..errors import ExtractionError, suggest
from ..optimize import STEPS
from .config import SECTIONS, read_config
from .paths import check_paths, path

MAX_ELEMENTS = 2**26

_COMMANDS = {
    "ship": (
        "Write the fastest ONNX file that meets an accuracy, and prove it.",
        "timm:mobilenetv2_100 --pretrained --data images --agreement 0.93 --output model.onnx",
    ),
    "quantize": (
        "Quantize a float model where a runtime fuses it, and calibrate it.",
        "timm:resnet18 --pretrained --data images --runtime onnxruntime --output int8.safetensors",
    ),
    "list": ("Show the layers.", "timm:resnet18 --pretrained"),
    "extract": (
        "Write blocks as standalone files.",
        "model.pt2 --layers 'layer1.*' --batchnorm folded --format onnx --output blocks",
    ),
    "verify": (
        "Check each block against the model.",
        "net.py:build --checkpoint best.pt --input-shape 1x3x64x64",
    ),
    "compare": (
        "Measure each layer's quantization error.",
        "timm:resnet18 --pretrained --quantize w4a8 --data images --html errors.html",
    ),
    "sensitivity": (
        "Find the quantizers that hurt the outputs.",
        "timm:resnet18 --pretrained --quantize w4a8 --data images --html blame.html",
    ),
    "calibrate": (
        "Mend a quantized model's ranges, scales, weights and biases.",
        "timm:resnet18 --pretrained --quantize w4a8 --data images --output calibrated.pt "
        "--steps ranges scales rounding bias",
    ),
    "retarget": (
        "Put the quantizers where a runtime fuses them.",
        "timm:resnet18 --pretrained --quantize int8 --data images --runtime onnxruntime "
        "--output placed.safetensors",
    ),
    "export": (
        "Write a whole model as ONNX, and prove the file.",
        "timm:resnet18 --checkpoint calibrated.pt --data images --output model.onnx",
    ),
    "profile": (
        "Measure each block's parity, latency and memory.",
        "torchvision:resnet50 --device auto",
    ),
}
_NEEDED = dict.fromkeys(("extract", "calibrate", "export", "ship"), ("output",)) | dict.fromkeys(
    ("quantize", "retarget"), ("runtime", "output")
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ExtractionError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = _parsers()
    options = parser.parse_args(argv)
    options.sections = {}
    if options.config is not None:
        command = commands[options.command]
        known = {a.dest: a for each in (*commands.values(), command) for a in each._actions}
        known = {key: action for key, action in known.items() if key not in ("help", "config")}
        textual = [key for key, a in known.items() if a.nargs != 0 and a.type in (None, path)]
        config, defaults = read_config(options.config, textual), {}
        for key, value in config.items():
            if key in SECTIONS:
                options.sections[key] = value
            elif key not in known:
                raise ExtractionError(
                    f"Unknown key {key!r} in {options.config}. {suggest(key, [*known, *SECTIONS])}"
                )
            elif value is not None:
                defaults[key] = _converted(known[key], value)
        own = {action.dest for action in command._actions}  # It may serve other commands too.
        defaults = {key: value for key, value in defaults.items() if key in own}
        command.set_defaults(**defaults, sections=options.sections)
        options = parser.parse_args(argv)
    if options.model is None and "model" not in options.sections:
        raise ExtractionError("Name a MODEL, such as timm:resnet18, or give one in --config.")
    for flag in _NEEDED.get(options.command, ()):
        if getattr(options, flag) is None:
            raise ExtractionError(f"{options.command} needs --{flag}.")
    targets = (getattr(options, key, None) for key in ("agreement", "output_sqnr", "max_drop"))
    if options.command == "ship" and sum(x is not None for x in targets) != 1:
        raise ExtractionError("ship needs one target: --agreement, --output-sqnr or --max-drop.")
    options.has_data = options.data is not None or "dataset" in options.sections
    if options.command in ("quantize", "ship") and not options.has_data:
        raise ExtractionError(f"{options.command} needs --data: the ranges come from real samples.")
    if options.command == "quantize" and options.quantize not in (None, "int8"):
        raise ExtractionError("quantize takes --weight-bits 8 or 4, in place of --quantize.")
    if options.quantize in ("int8", "w4a8") and "output" in options and not options.has_data:
        raise ExtractionError(
            f"{options.command} with --quantize {options.quantize} needs --data: the ranges of the "
            "activations come from real samples."
        )
    check_paths(options)
    return options


def shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(
        r"[0-9]{1,10}([x,][0-9]{1,10}){0,7}", cleaned := re.sub(r"[][()\s]", "", text.lower())
    ):
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a shape like 1x3x224x224")
    sizes = tuple(map(int, re.split("[x,]", cleaned)))
    if not 0 < math.prod(sizes) <= MAX_ELEMENTS:
        raise argparse.ArgumentTypeError(
            f"the shape {text} must have from 1 to {MAX_ELEMENTS:,} elements"
        )
    return sizes


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not int(text):
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a positive whole number")
    return int(text)


def share(text: str) -> float:
    number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < number <= 1:
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a share like 0.95 or 95%")
    return number


def drop(text: str) -> float:
    return 0.0 if float(text.removesuffix("%")) == 0 else share(text)


def decibels(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a number like 30")
    return number


def axis(text: str) -> tuple[int, str]:
    if not (found := re.fullmatch(r"([0-9]):(\w+)", text)):
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not an axis and a name, like 2:height")
    return int(found[1]), found[2]


def _converted(action: argparse.Action, value: Any) -> Any:
    """A config's value, checked as the flag's would be."""
    try:
        if action.nargs == 0:
            if not isinstance(value, bool):
                raise argparse.ArgumentTypeError("it must be true or false")
            return value
        several = action.nargs == "+"
        items = value if several and isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in items) and action.type is not shape:
            raise argparse.ArgumentTypeError("it must be a plain value")
        if any(isinstance(item, float) for item in items) and action.type in (None, path):
            raise argparse.ArgumentTypeError("a name that looks like a number needs quotes")
        items = [(action.type or str)(str(item)) for item in items]  # type: ignore[operator]
        if action.choices and any(item not in action.choices for item in items):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(map(str, action.choices))}")
        return items if several else items[0]
    except (argparse.ArgumentTypeError, ValueError) as error:
        raise ExtractionError(f"Bad value for {action.dest!r} in the config: {error}.") from error


def _parsers() -> tuple[_Parser, dict[str, argparse.ArgumentParser]]:
    examples = {name: f"  subgraph-extract {name} {line}" for name, (_, line) in _COMMANDS.items()}
    style: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    statuses = "0 success, 1 a failed proof or a missed target, 2 bad input"
    parser = _Parser(
        prog="subgraph-extract",
        description="Make quantized PyTorch models accurate and fast, and prove the files.",
        epilog="\n".join(["examples:", *examples.values(), f"\nExit status: {statuses}."]),
        **style,
    )
    choice = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands: dict[str, argparse.ArgumentParser] = {}
    for name, (summary, _) in _COMMANDS.items():
        commands[name] = choice.add_parser(
            name, help=summary, description=summary, epilog=f"example:\n{examples[name]}", **style
        )
        _add_common(commands[name])
        _add_own(name, commands[name])
    return parser, commands


def _add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    zoos = "timm:NAME, torchvision:NAME, hf:NAME_OR_FOLDER"
    what = f"{zoos}, package.module:factory, file.py:factory or a .pt2 file"
    add("model", nargs="?", metavar="MODEL", help=what)
    what = "YAML or JSON; flags override it; it imports the code that it names"
    add("--config", type=path, metavar="FILE", help=what)
    add("--json", action="store_true", help="print only the report, as JSON")
    add("--device", default="cpu", help="cpu (default), cuda, cuda:1, 0 or auto")

    add = parser.add_argument_group("weights").add_argument
    what = "download timm's or torchvision's weights"
    add("--pretrained", action=argparse.BooleanOptionalAction, help=what)
    what = "safetensors, torch.save or NNCF checkpoint"
    add("--checkpoint", type=path, metavar="FILE", help=what)
    add("--checkpoint-key", metavar="KEY", help="the entry that holds the weights, such as ema")
    what = "load a checkpoint or .pt2 file that holds pickles, which runs code from it"
    add("--allow-pickle", action="store_true", help=what)
    what = "quantize first; NNCF does all but int8 for a --runtime; int4 is for weights alone"
    add("--quantize", choices=["int8", "w4a8", "int4"], help=what)
    add("--group-size", type=count, default=64, metavar="N", help="for int4 (default 64)")

    add = parser.add_argument_group("inputs").add_argument
    what = "such as 1x3x224x224; by default, what the model or the data knows"
    add("--input-shape", type=shape, metavar="SHAPE", help=what)
    what = "a folder of images, a file of tensors, or text for an hf: model"
    add("--data", type=path, metavar="PATH", help=what)
    what = "use at most this many, spread over the data (default 128, and 2048 for ship)"
    add("--samples", type=count, metavar="N", help=what)
    add("--batch-size", type=count, metavar="N", help="default 8")


def _add_own(name: str, parser: argparse.ArgumentParser) -> None:
    add, modes = parser.add_argument_group(name).add_argument, ["frozen", "folded", "omitted"]
    if name in ("extract", "verify", "profile", "calibrate"):
        add("--layers", nargs="+", metavar="NAME_OR_GLOB", help="by default, all")
    if name in ("extract", "verify", "profile", "export"):
        add("--batchnorm", choices=modes, default="folded" if name == "export" else "frozen")
    if name == "extract":
        add("--format", choices=["pt2", "onnx"], default="pt2")
        add("--region", nargs="+", metavar="MODULE", help="write each of these modules as one file")
        add("--output", type=path, metavar="DIR")
    if name in ("compare", "sensitivity", "calibrate", "retarget", "export", "ship"):
        what = "a quantized checkpoint or .pt2 file, in place of --quantize"
        add("--quantized", type=path, metavar="FILE", help=what)
    if name == "profile":
        what = "an earlier run's --json; the status is 1 if a layer is slower than there"
        add("--baseline", type=path, metavar="FILE", help=what)
        add(
            "--tolerance", type=float, metavar="ERROR", help="by default, that of each block's type"
        )
    if name == "compare":
        columns = ["weight_sqnr", "isolated_sqnr", "accumulated_sqnr", "mean_shift"]
        add("--sort", metavar="COLUMN", choices=columns, help="%(choices)s: worst first")
    if name in ("compare", "sensitivity"):
        add("--html", type=path, metavar="FILE", help="also write a page that says what to mend")
    if name == "calibrate":
        _add_calibration(add)
    if name == "export":
        _add_export(add)
    if name == "quantize":
        what = "4 is for linear layers, in groups (default 8)"
        add("--weight-bits", type=count, choices=[8, 4], default=8, help=what)
    if name in ("quantize", "retarget", "ship"):
        what = "by default, those that are installed compete"
        add("--runtime", choices=RUNTIMES, help=what if name == "ship" else None)
        add(
            "--output", type=path, metavar="FILE", help="ONNX" if name == "ship" else "a checkpoint"
        )
    if name == "ship":
        add("--agreement", type=share, metavar="SHARE", help="with the float model, in its task")
        what = "what is to agree; by default, classes or pixels where the outputs show that"
        add("--task", choices=TASKS, help=what)
        what = "of top-1 accuracy, for data with labels, as in a folder for each class"
        add("--max-drop", type=drop, metavar="SHARE", help=what)
        add("--outputs", nargs="+", metavar="NAME", help="those to keep; by default, all")
        add("--output-sqnr", type=decibels, metavar="DB", help="for each part of each output")
        add(
            "--html",
            type=path,
            metavar="FILE",
            help="also write a page of the candidates and the changes",
        )
    if name in ("quantize", "retarget", "export", "ship"):
        what = "where the file will run (default: any, which is right on all)"
        add("--processor", choices=PROCESSORS, default="any", help=what)
    if name in ("export", "ship"):
        what = "write a timm: or torchvision: model that has no trained weights"
        add("--random-weights", action="store_true", help=what)
        what = "beside the batch, such as 2:height 3:width"
        add("--dynamic-axes", type=axis, nargs="+", metavar="AXIS:NAME", help=what)
    if name in ("calibrate", "ship"):
        what = "to judge on, in place of samples held out from --data"
        add("--validation-data", type=path, metavar="PATH", help=what)
        add(
            "--resume", type=path, metavar="DIR", help="keep finished work there, and go on from it"
        )
    if name not in ("list", "verify", "profile"):
        add("--overwrite", action="store_true", help="replace files that exist")


def _add_calibration(add: Callable[..., Any]) -> None:
    what = "all do best (default: rounding bias)"
    add("--steps", nargs="+", choices=STEPS, default=["rounding", "bias"], help=what)
    what = "first choose each weight's bits, under this average"
    add("--average-bits", type=float, metavar="BITS", help=what)
    add("--bit-choices", type=count, nargs="+", metavar="N", help="for that (default 2 3 4 5 6 8)")
    what = "for Hessians and activations; the rest of those wait on disk (default 2048)"
    add("--memory-budget", type=count, default=2048, metavar="MIB", help=what)
    add("--output", type=path, metavar="FILE", help="a checkpoint; .pt2 for a .pt2 model")


def _add_export(add: Callable[..., Any]) -> None:
    add("--output", type=path, metavar="FILE")
    add("--unsigned", action="store_true", help="uint8 activations, also for TensorRT")
    add("--runtime", choices=RUNTIMES, help="write the file for it, and prove it there")
    what = "store 4-bit weights as int8, for which runtimes have kernels"
    add("--no-int4", action="store_true", help=what)
