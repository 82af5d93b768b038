"""The `ship` command, as an edge of the call."""

from typing import Any

from ..errors import ExtractionError
from ..optimize.ship import TwinMaker, ship
from ..optimize.shipment import Shipment
from . import outputs
from .job import Job
from .quantize import quantize_for_runtimes


def run_ship(job: Job) -> Shipment:
    options = job.options
    if options.quantize == "int4":
        raise ExtractionError("ship needs --quantize int8 or w4a8. For int4 weights, use export.")
    if options.output.suffix.lower() != ".onnx":
        raise ExtractionError("ship writes ONNX. Name --output like model.onnx.")
    if options.quantize:
        job.check_twins()
    job.recorded  # noqa: B018 (It says so if the data does not fit.)
    data: Any = job.batches
    validation = options.validation_data and job.batches_of(options.validation_data)
    if options.max_drop is not None:
        data, validation = data.labelled(), validation and validation.labelled()
    twin: Any = options.quantized and job.quantized
    if options.quantize == "w4a8":
        twin = TwinMaker(lambda batches: quantize_for_runtimes(job.model, batches, "w4a8"))
    flags = (
        "agreement",
        "output_sqnr",
        "max_drop",
        "task",
        "runtime",
        "processor",
        "outputs",
        "resume",
    )
    shipment = ship(
        job.model,
        data,
        outputs.in_its_folder(options.output),
        quantized=twin,
        dynamic_axes=outputs.dynamic_axes(job.recorded, job),
        validation_data=validation,
        **{flag: getattr(options, flag) for flag in flags},
    )
    if options.html:
        shipment.save_html(outputs.in_its_folder(options.html))
    return shipment
