"""The forms in which PyTorch's tools save an optimizer, and the parameter behind each name."""

import collections
import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from optax_ext._src.inputs.trees import Name
from optax_ext.interop._history import check_complete
from optax_ext.interop._naming import Naming, StateDict

_STATE, _GROUPS = "state", "param_groups"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Parameter:
    """One parameter of a PyTorch optimizer."""

    source: int
    """Which of the given dicts it is in."""
    key: int | str
    """Its index, or in a distributed checkpoint its name."""
    name: int | str
    group: StateDict
    entries: StateDict | None
    """PyTorch makes them when it first has a gradient."""

    def __str__(self) -> str:
        return f"state[{self.key}]"

    @property
    def is_of_muon(self) -> bool:
        """The first Muon has no other option than a momentum, where SGD and RMSprop have more."""
        options = self.group.keys()
        is_first_muon = "momentum" in options and not options & {"dampening", "alpha", "betas"}
        return bool(self.group.get("use_muon", "ns_steps" in options or is_first_muon))


def _is_flat(state_dict: StateDict) -> bool:
    """Whether its keys are whole paths, as with `flatten_optimizer_state_dict=True`."""
    return any(str(key).startswith(f"{_GROUPS}.") for key in state_dict)


def _unflattened(state_dict: StateDict) -> StateDict:
    parts: dict[str, Any] = {part: collections.defaultdict(dict) for part in (_STATE, _GROUPS)}
    for key, value in state_dict.items():
        part, _, rest = str(key).partition(".")
        owner, _, entry = rest.rpartition(".")
        if part not in parts or not owner:
            raise ValueError(
                f"The dict has the extra key {key!r}. Pass the optimizer's keys alone."
            )
        parts[part][owner][entry] = value
    # The files of a checkpoint number the groups. Otherwise each parameter has a copy of its own.
    groups = [
        group if "params" in group else group | {"params": [name], "param_names": [name]}
        for name, group in parts[_GROUPS].items()
    ]
    return {_STATE: dict(parts[_STATE]), _GROUPS: groups}


def _nested(state_dict: StateDict) -> StateDict:
    """In the form of `optimizer.state_dict()`."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"The state is a {type(state_dict).__name__}. Pass optimizer.state_dict().")
    if _is_flat(state_dict):
        return _unflattened(state_dict)
    if _GROUPS not in state_dict:
        raise ValueError(f'The dict lacks "{_GROUPS}". {_where_to_look(state_dict)}')
    groups = state_dict[_GROUPS]
    groups = list(groups.values() if isinstance(groups, Mapping) else groups)
    return {_STATE: state_dict.get(_STATE, {}), _GROUPS: groups}  # A checkpoint drops empty dicts.


def _where_to_look(state_dict: StateDict) -> str:
    if not state_dict:
        return "With cpu_offload=True, only rank 0 gets a full state_dict. Pass that rank's."
    for key, value in state_dict.items():
        if isinstance(value, Mapping) and (_GROUPS in value or _is_flat(value)):
            return f"It is a whole checkpoint, so pass its entry {key!r}."
        if f".{_GROUPS}." in str(key):
            return f"Remove the prefix {key.partition(_GROUPS)[0]!r} from the optimizer's keys."
    return "Pass optimizer.state_dict()."


def in_the_form_of(template: StateDict, state: StateDict, *, steps: int) -> dict[str, Any]:
    """A dict with these entries, and the template's groups, in which any count is `steps`."""
    if not _is_flat(template):
        groups = copy.deepcopy(_nested(template)[_GROUPS])
        return {_STATE: state, _GROUPS: [x | {"step": steps} if "step" in x else x for x in groups]}
    entries = {f"{_STATE}.{key}.{k}": x for key, own in state.items() for k, x in own.items()}
    return entries | {
        key: steps if key.endswith(".step") else copy.deepcopy(x)
        for key, x in template.items()
        if key.startswith(_GROUPS)
    }


def _check_is_known(group: StateDict) -> None:
    # RAdam's state has the same entries as Adam's. Only its options differ.
    if {"betas", "foreach"} <= group.keys() and "amsgrad" not in group:
        raise ValueError(
            "The state_dict is that of RAdam or another variant, whose steps Adam does not "
            "continue. Pass one of Adam, AdamW, Adadelta or Muon, or start afresh."
        )
    if not group.get("bias_correction", True):
        raise ValueError(
            "The group has bias_correction=False, whose steps Adam does not continue. Late in a "
            "run they hardly differ: to go on with the correction, set it to True in the dict."
        )


def _parameters(state_dicts: Sequence[StateDict]) -> Iterator[Parameter]:
    for source, state_dict in enumerate(state_dicts):
        entries = {str(key): own for key, own in state_dict[_STATE].items()}
        for group in state_dict[_GROUPS]:
            _check_is_known(group)
            keys = group["params"]
            for key, name in zip(keys, group.get("param_names", keys), strict=True):
                own = entries.get(str(key))
                yield Parameter(source=source, key=key, name=name, group=group, entries=own)


def _check_all_are_in_groups(state_dict: StateDict) -> None:
    grouped = {str(key) for group in state_dict[_GROUPS] for key in group["params"]}
    if extra := set(map(str, state_dict[_STATE])) - grouped:
        raise ValueError(
            f"The state has the extra indices [{', '.join(sorted(extra))}], which are in no group. "
            "Pass the optimizer's whole state_dict."
        )


def _by_name(parameters: Sequence[Parameter]) -> dict[int | str, list[Parameter]]:
    """A parameter may be named by digits, so only an integer is sure to mean an index."""
    ways = (
        lambda x: str(x.key),
        lambda x: str(x.name) if isinstance(x.name, str) else None,
        lambda x: x.key if isinstance(x.key, str) else None,
        lambda x: int(x.key) if str(x.key).isdecimal() else None,
    )
    found: dict[Any, list[Parameter]] = {}
    for way in ways:  # A later way of naming wins.
        own = collections.defaultdict(list)
        for parameter in parameters:
            own[way(parameter)].append(parameter)
        found |= own
    return found


def _only(leaf: Name, name: int | str, found: list[Parameter], *, is_matrix: bool) -> Parameter:
    alike = [x for x in found if x.is_of_muon == is_matrix]
    if not alike:
        theirs, ours = ("another optimizer", "Muon") if is_matrix else ("Muon", "another optimizer")
        raise ValueError(
            f"PyTorch trains {name} with {theirs}, but tx trains {leaf} with {ours}. Build tx as "
            "in PyTorch. To change the optimizer afterwards, use interop.convert."
        )
    if len(alike) > 1:
        raise ValueError(
            f"{name}, for {leaf}, is in {len(alike)} of the state_dicts. Build the PyTorch "
            "optimizers from named_parameters(), and give names instead of indices."
        )
    return alike[0]


def locate(
    state_dicts: Sequence[StateDict], naming: Naming, matrices: Collection[Name]
) -> dict[Name, list[Parameter]]:
    """The parameters of each leaf. Those of a kind that the dicts lack altogether are left out."""
    state_dicts = list(map(_nested, state_dicts))
    parameters = list(_parameters(state_dicts))
    by_name, kinds = _by_name(parameters), {x.is_of_muon for x in parameters}
    places, missing = {}, []
    for leaf, names in naming.foreign.items():
        is_matrix = leaf in matrices
        # Each dict counts from 0, so an index says nothing of a dict that was left out.
        is_named = any(isinstance(name, str) and name in by_name for name in names)
        if kinds == {not is_matrix} and not is_named:
            continue
        missing += [name for name in names if name not in by_name]
        places[leaf] = [
            _only(leaf, name, by_name[name], is_matrix=is_matrix)
            for name in names
            if name in by_name
        ]
    claimed = collections.Counter(x for own in places.values() for x in own)
    for parameter, uses in claimed.items():
        if uses > 1:
            raise ValueError(f"names gives {parameter.name} to {uses} leaves. Give each its own.")
    # A frozen parameter has no state, and needs no leaf.
    extra = [x.name for x in parameters if x not in claimed and x.entries is not None]
    remedy = "Map each leaf to its PyTorch name or index with names=, and build tx as in PyTorch."
    check_complete("The PyTorch optimizer", missing=missing, extra=extra, remedy=remedy)
    for state_dict in state_dicts:
        _check_all_are_in_groups(state_dict)
    return places
