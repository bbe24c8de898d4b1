"""Work for the back ends on PyTorch tensors, and the calls that describe it to the C++."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

READ, WRITE, SUM_BAGS, DOT_BAGS = "read", "write", "sum_bags", "dot_bags"


@dataclasses.dataclass(frozen=True)
class Rule:
    """What the C++ declares of an update rule."""

    slots: list[str]
    row_slot: str | None
    scalars: list[str]
    gradient: str | None  # The name that the rule's signature has for it.
    flags: list[str]
    uses_history: bool

    @property
    def variables(self) -> list[str]:
        return ["var", *self.slots, *filter(None, [self.row_slot])]


@dataclasses.dataclass(frozen=True)
class Job:
    """A rule's name or one of the four above, and its tensors under the names in docs/ops.md.

    `grad` is the gradient, a copy's dense array, or the array with a row for each bag. `result`
    takes a preview of an update, or the dot products. `indices` has shape [ids, coordinates], and
    indexes the sliced axes from `index_axis` on.
    """

    rule: str
    tensors: dict[str, torch.Tensor]
    slices: tuple[slice, ...] = ()
    index_axis: int = 0
    slots_like_parent: bool = True
    flags: tuple[str, ...] = ()  # Those that are true.

    def copy_to(self, device: torch.device) -> Job:
        tensors = {name: tensor.to(device, copy=True) for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, tensors=tensors)


@dataclasses.dataclass(frozen=True)
class Call:
    """As in ffi/actions.h. The results of an update are its variables."""

    action: str
    text: str
    variables: list[torch.Tensor]
    inputs: list[torch.Tensor]
    results: list[torch.Tensor]

    def copy_to(self, device: torch.device) -> Call:
        lists = (self.variables, self.inputs, self.results)
        variables, inputs, results = ([x.to(device, copy=True) for x in own] for own in lists)
        results = variables if self.action == "update" else results
        return Call(self.action, self.text, variables, inputs, results)


def _place(tensor: torch.Tensor, among: list[torch.Tensor]) -> int:
    if not any(tensor is other for other in among):
        among.append(tensor)
    return [tensor is other for other in among].index(True)


def _region_fields(job: Job) -> dict[str, str]:
    shape, lists = job.tensors["var"].shape, {}
    if job.slices:
        bounds = [part.indices(size) for part, size in zip(job.slices, shape, strict=False)]
        lists["begin"], ends, lists["strides"] = map(list, zip(*bounds, strict=True))
        lists["end"] = [end if end >= 0 else -n - 1 for end, n in zip(ends, shape, strict=False)]
    if "indices" in job.tensors:
        lists["index_axes"] = [job.index_axis + c for c in range(job.tensors["indices"].shape[1])]
    return {name: ",".join(map(str, numbers)) for name, numbers in lists.items()}


def _line(job: Job, rules: dict[str, Rule], call: Call) -> str:
    """Describes the job, and adds its tensors to the call."""
    name = "Add" if job.rule in (READ, WRITE) else job.rule
    rule, fields = rules[name], _region_fields(job)
    fields["slot_layout"] = "parent" if job.slots_like_parent else "region"
    fields["bad_indices_policy"] = "IGNORE"
    fields |= {flag: str(flag in job.flags).lower() for flag in rule.flags}
    for word, tensor in job.tensors.items():
        if word != "result":
            place = _place(tensor, call.variables if word in rule.variables else call.inputs)
            fields[rule.gradient if word == "grad" and rule.gradient else word] = str(place)
    return " ".join([name, *map("=".join, fields.items())])


def call_of(jobs: Sequence[Job], rules: dict[str, Rule]) -> Call:
    """The call for several updates, or for one job of any kind."""
    kind, tensors = jobs[0].rule, jobs[0].tensors
    if kind in (SUM_BAGS, DOT_BAGS):
        inputs = [tensors["var"], tensors["indices"].view(-1), tensors["splits"]]
        if kind == DOT_BAGS:
            return Call(kind, "", [], [*inputs, tensors["grad"]], [tensors["result"]])
        weights = tensors.get("weights", tensors["var"].new_empty(0, dtype=torch.float32))
        return Call(kind, "", [], [*inputs, weights], [tensors["grad"]])
    call = Call(kind, "", [], [], [])
    text = "\n".join(_line(job, rules, call) for job in jobs)
    if kind in (READ, WRITE):
        return dataclasses.replace(call, text=text)
    if "result" in tensors:
        return dataclasses.replace(call, action="preview", text=text, results=[tensors["result"]])
    return dataclasses.replace(call, action="update", text=text, results=call.variables)
