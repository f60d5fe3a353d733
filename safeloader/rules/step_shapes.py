"""How two sizes disagree in a training step, and what would make them agree.

Shapes alone do not show whether the data or the model is the odd side. So where no change of axes reconciles them, the
advice has a cure for each side.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from ..core.batch_fields import Reading
from ..core.in_hand import Held
from ..introspect.calls import Argument
from ..report import words

Shape = tuple[int, ...]
Clash = tuple[str, str]  # what was seen, and what to do

SIZES_OF_A_LAYER = ("in_features", "in_channels", "num_features", "input_size")
_MOST_CHANNELS = 4
_USUAL_STRIDE = 32


class Inputs(NamedTuple):
    """Of the batch."""

    size: int
    is_first: bool  # otherwise the model has taken other sizes, and is not to be built for this one
    field: str | None = None  # the first that may be an image, a volume or a signal
    sides: Shape = ()  # of one sample; less the channels, for an image or a volume
    shapes: tuple[tuple[str, Shape], ...] = ()  # of each field that is one tensor

    @classmethod
    def of(cls, readings: Sequence[Reading], held: Held) -> Inputs:
        wholes = {it.field.path: it.values[0] for it in readings if it.field.whole is not None}
        found = cls(held.size, not held.number, shapes=tuple((path, it.shape or ()) for path, it in wholes.items()))
        for path, value in wholes.items():
            if len(shape := value.shape or ()) > 2 and "float" in str(value.dtype):
                return found._replace(field=path, sides=shape[1 + (len(shape) > 3) :])
        return found

    def with_rows(self, count: int) -> str | None:
        """The first field that has so many once its first two axes are joined."""
        fitting = ((path, it) for path, it in self.shapes if len(it) > 1 and it[1] > 1 and it[0] * it[1] == count)
        return next((f"{path}, which is {list(shape)}" for path, shape in fitting), None)

    @property
    def or_resize(self) -> str:
        has = f"{self.field}, which is {_by(self.sides)}," if self.field else "the input"
        return f"bring {has} to the size that the model was built for"


def _by(sides: Shape) -> str:
    return " by ".join(map(str, sides)) + " long" * (len(sides) == 1)


def of_a_layer(layer: Any, has: Shape, inputs: Inputs, field: str | None) -> Clash | None:
    """`field` is the batch's, if the layer is given that itself."""
    sizes = vars(layer)
    setting = next(name for name in SIZES_OF_A_LAYER if name in sizes)
    needs, kernel = sizes[setting], sizes.get("kernel_size", ())
    rank = len(kernel) + 2 if kernel else 3 if isinstance(layer, nn.RNNBase) else None
    axis = 1 if kernel or setting == "num_features" else -1
    if not has or needs < 1:
        return None
    if rank and len(has) != rank and (has[-1] != needs or kernel or len(has) > rank):
        return _axes_for_a_layer(has, rank, axis, needs, inputs.size)
    if axis >= len(has):
        return None
    if has[axis] == needs and isinstance(layer, nn.RNNBase):
        if layer.batch_first or len(has) != 3 or not has[0] == inputs.size != has[1]:
            return None
        says = f"the layer has batch_first=False, so it takes the input for {has[0]} steps of {has[1]} samples"
        return says, "build it with batch_first=True"
    if has[axis] == needs:
        reaches = [step * (size - 1) + 1 for step, size in zip(sizes.get("dilation", ()), kernel, strict=False)]
        room = [
            side + 2 * pad for side, pad in zip(has[2:], sizes.get("padding", ()), strict=False) if type(pad) is int
        ]
        if sizes.get("transposed") or all(side >= reach for side, reach in zip(room, reaches, strict=False)):
            return None
        says = f"the input is {_by(has[2:])} at this layer, and its kernel is {_by(tuple(reaches))}"
        return says, f"pad or enlarge {inputs.field or 'the input'} in the dataset, or leave out samples this small"
    says = f"the layer has {setting}={needs}, and is given {has[axis]}"
    if not kernel and inputs.size > 1 and has[-1] == math.prod(has) == inputs.size * needs:
        advice = "keep the batch's axis when flattening: view(batch_size, -1), or view(num_graphs, -1) in PyG"
        return (
            f"the layer is given all {inputs.size} samples as one row: {has[-1]} is {inputs.size} times {needs}",
            advice,
        )
    if setting == "in_features" and len(has) > 2 and math.prod(has[1:]) == needs:
        return f"{says}; each sample has {needs} values in all", "flatten each sample before it: .flatten(1)"
    if not inputs.is_first:
        return says, f"earlier batches passed, so {inputs.or_resize}"
    rebuild = f"build the layer with {setting}={has[axis]}"
    for path, shape in inputs.shapes if not field and len(has) > 3 else ():
        if sorted(shape) == sorted(has) and shape[axis] == needs:
            advice = "leave out the permute or rearrange in between, or have the dataset give the order that it expects"
            return f"{says}; {path} is {list(shape)}, which fits, and the step has reordered its axes", advice
    if len(others := [number for number in range(1, len(has)) if has[number] == needs]) == 1:
        move = f".movedim({others[0]}, {axis})"
        return (
            f"{says}; axis {others[0]} has {needs}",
            f"if the axes are out of order, call {move}; if not, {rebuild}",
        )
    if setting == "in_features" and not field and len(has) == 2 and inputs.field:
        return says, f"{rebuild}; or, if that number follows from the input's size, {inputs.or_resize}"
    noun = "channel" if axis == 1 and len(has) > 2 else "feature"
    gives = f"have {field or 'the dataset, or what comes before the layer,'} give {words.count(needs, noun)}"
    return says, f"{gives}; or, if {has[axis]} is right, {rebuild}"


def _axes_for_a_layer(has: Shape, rank: int, axis: int, needs: int, size: int) -> Clash | None:
    says = f"the layer takes {rank} axes, and is given {len(has)}"
    if len(has) == rank + 1 and (lone := [n for n in range(1, len(has)) if has[n] == 1]):
        spare = next((n for n in lone if (*has[:n], *has[n + 1 :])[axis] == needs), None)
        if spare is not None:
            return says, f"drop the spare axis of size 1, here with .squeeze({spare}) or where the dataset adds it"
    if len(has) == rank + 1 and has[1:][axis] == needs:
        says += f": each sample holds {has[1]} inputs, such as crops or frames"
        return says, "fold them into the batch with .flatten(0, 1), and combine or repeat to match the labels"
    if len(has) != rank - 1 or has[0] != size:
        return None
    if axis < 0:
        advice = "add the axis of features with .unsqueeze(-1)" + ", and build the layer with input_size=1" * (
            needs > 1
        )
        return f"{says}, so it takes the batch's {size} samples for the steps of one", advice
    advice = f"each sample needs an axis of {needs} first; see where the dataset, collate_fn or the step drops it"
    says = f"the layer is given one axis too few, and takes the batch's {size} samples for channels"
    return says, "add it with .unsqueeze(1)" if needs == 1 else f"{advice}, as an extra [0] does"


def of_a_reshape(name: str, has: Shape, inputs: Inputs) -> Clash | None:
    if len(has) < 2 or has[0] != inputs.size:
        return None
    each = math.prod(has[1:])
    advice = (
        f"{inputs.or_resize}; or take the sizes from the tensor, as .flatten(1) does, and fit the next layer to them"
    )
    return f"`{name}` has {each:,} values for each sample, which do not fill the shape that this line asks for", advice


def of_a_loss(target: Argument, inputs: Inputs) -> Clash | None:
    if target.value is None or target.shape is None:
        return None
    has, needs = tuple(target.value.shape), tuple(target.shape)
    if has == needs or not (has and needs):
        return None
    own, other = inputs.with_rows(has[0]), inputs.with_rows(needs[0])
    if own and other and own != other and has[1:] == needs[1:]:
        is_rgba = 3 * has[0] == 4 * needs[0] and has[1:] == (3,)
        says = f"the target has as many rows as {own}, and the model's output as many as {other}"
        rgba = '. An RGBA image that is viewed as three channels gives 4 for 3; call .convert("RGB")' * is_rgba
        return says, f"give the two the same length in the dataset, since the loss compares them row by row{rgba}"
    if own and needs == (inputs.size,) and has == (inputs.size * (target.limit or 0),):
        return f"the target is {own}, flattened", "pass one class number for each sample; if it is one-hot, .argmax(1)"
    if has[0] == inputs.size != needs[0] and not needs[0] % inputs.size:
        advice = (
            "look in the model for a view(-1, n) whose n does not fit the input: write .flatten(1) and fit the next "
            f"layer to it, or {inputs.or_resize}. If there is a row for each step or crop, reduce them to one"
        )
        return f"the model's output has {needs[0]} rows for the batch's {inputs.size} samples", advice
    if target.role == "classes" and len(has) == 1 < len(needs) and has[0] == needs[0]:
        advice = "the loss takes one row of scores for each label; flatten or pool the output to [batch, classes]"
        return f"the target has one label for each sample, and the model's output has {_by(needs[1:])} more", advice
    if target.function.startswith("binary") and len(needs) == 2 and needs[1] > 1 and has in (needs[:1], (needs[0], 1)):
        advice = (
            f"for one class of several, use CrossEntropyLoss with int64 labels; to keep this loss, pass "
            f"one_hot(labels, {needs[1]}).float(), or give the model one output"
        )
        return f"the target has one number for each sample, and the model's output has {needs[1]}", advice
    return of_a_pair(
        ("the target", has),
        ("the model's output" + ", less its classes," * (target.role == "classes"), needs),
        inputs,
        False,
    )


def of_a_pair(one: tuple[str, Shape], other: tuple[str, Shape], inputs: Inputs, is_joined: bool) -> Clash | None:
    """Two tensors that a call compares, or joins along their channels."""
    (name, has), (others_name, needs) = one, other
    if len(has) != len(needs) or len(has) < 2 or has == needs or has[0] != needs[0] != 1 != has[0]:
        return None
    says = f"{name} is {list(has)}, and {others_name} is {list(needs)}"
    for (last, shape), first in ((one, needs), (other, has)) if len(has) > 2 else ():
        if (
            shape[1:-1] == first[2:]
            and shape[2:] != first[2:]
            and (shape[-1] == first[1] or shape[-1] <= _MOST_CHANNELS)
        ):
            rest = f", and give both the same number of them ({shape[-1]} and {first[1]} now)" * (shape[-1] != first[1])
            return f"{says}: {last} has its channels last", f"put them first with .movedim(-1, 1){rest}"
    axes = [axis for axis in range(1, len(has)) if has[axis] != needs[axis] and 1 not in (has[axis], needs[axis])]
    if is_joined:
        is_rounded = any(axis > 1 for axis in axes) and all(
            abs(has[it] - needs[it]) <= min(8, max(1, min(has[it], needs[it]) // 3)) for it in axes if it > 1
        )
        if not (
            is_rounded and any(side % _USUAL_STRIDE for side in inputs.sides) and len(has) == len(inputs.sides) + 2 > 3
        ):
            return None
        advice = (
            f"halving an odd size and doubling it loses a row; pad or resize {inputs.field}, which is "
            f"{_by(inputs.sides)}, to a multiple of the model's total stride, such as {_USUAL_STRIDE}"
        )
        return says, advice
    if not axes:
        return None
    if axes == [1] and 1 in (has[0], needs[0]) and len(has) == 3:
        return says, f"if one is a table of positions, {inputs.or_resize}, or build the table for this length"
    if axes[-1] == len(has) - 1 and len(has) > 2:
        return says, "resize, crop or pad one to the other's size, in the dataset or with interpolate() in the step"
    return (
        says,
        f"make them agree on axis {axes[0]}: change what the dataset gives, or the size the model is built with",
    )
