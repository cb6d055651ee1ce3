"""Writes a network in a form that stock Caffe 1.0 can run, to serve as the reference.

Stock layers keep their original options, so that Caffe interprets them independently of this frontend.
"""

from bench.frontends.base import CaffeProgram
from bench.frontends.caffe.builder import Values
from bench.frontends.caffe.convert import Conversion
from bench.frontends.caffe.lowering import LOWERINGS
from bench.frontends.caffe.rules import RULES
from bench.frontends.caffe.writer import StockWriter, dims

# In place, Softmax would overwrite the logits that are checked, and Caffe refuses to run AbsVal.
_NEVER_IN_PLACE = ("Softmax", "ArgMax", "AbsVal")


def stock_program(conversion: Conversion, values: Values, is_traced: bool = False) -> CaffeProgram:
    """Returns the network as a program for stock Caffe.

    With `is_traced`, the program returns every blob as each layer writes it, instead of the network's
    outputs.
    """
    writer = StockWriter(conversion.blobs)
    for name, spec in conversion.inputs.items():
        writer.layer("Input", [], [name], f"input_param {{ shape {{ {dims(spec.shape)} }} }}")

    current = {name: name for name in conversion.inputs}  # maps original blob names to the program's
    read: set[str] = set()
    logits = {step.label: name for name, step in conversion.logits.items()}
    checked = {}
    # For each layer and top: the program's blob, and the program's layer after which to read that blob.
    written: dict[tuple[str, str], tuple[str, str]] = {}
    parts: dict[str, list[str]] = {}
    for step in conversion.steps:
        layer, first = step.layer, len(writer.names)
        bottoms = [current[blob] for blob in layer.bottoms]
        weights = [values[parameter.key].reshape(parameter.shape) for parameter in step.parameters]
        if step.label in logits:
            checked[logits[step.label]] = bottoms[0]
        lower = LOWERINGS.get(layer.type)
        tops = lower(writer, step, bottoms, weights) if lower else None
        if tops is None:
            # Caffe also refuses to work in place on a blob that another layer has read.
            stays = layer.type not in _NEVER_IN_PLACE and len(set(bottoms)) == len(bottoms)
            tops = [
                top
                if top not in current
                else current[top]
                if stays and current[top] not in read
                else writer.blob()
                for top in layer.tops
            ]
            rule = RULES[layer.type]
            options = step.options.only(*rule.options - {"round_mode", "ceil_mode"}).dump_for_caffe()
            writer.layer(
                layer.type, bottoms, tops, f"{rule.section} {{ {options} }}" if options else "", weights
            )
        parts.setdefault(layer.name, []).extend(writer.names[first:])
        read.update(set(bottoms) - set(tops))
        current.update(zip(layer.tops, tops, strict=True))
        written |= {(step.label, top): (current[top], writer.last_layer) for top in layer.tops}
    if is_traced:
        places = {tap.tensor: written[step.label, tap.blob] for step, tap, _ in conversion.taps()}
        blobs, after = ({name: place[part] for name, place in places.items()} for part in (0, 1))
        return CaffeProgram(writer.text(), writer.weights, blobs, after)
    outputs = {name: current[blob] for name, blob in conversion.outputs.items()}
    return CaffeProgram(writer.text(), writer.weights, outputs | checked, parts=parts)
