"""The format of the config of `apir-tune search`, as pydantic models.

Numbers arrive as the text that was typed (see `apir.formats.documents`), so `010` stays `010` on a command line and is
10 in a count. Fields of type `Any` are checked by `apir.tune.search`, which `engine.tune` uses without pydantic.
"""

import re
import reprlib
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictStr,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    model_validator,
)

from apir.errors import Error
from apir.formats import values
from apir.ir.mesh import MAX_RANKS
from apir.tune.search.records import Objective

VERSION = 1
MAX_KEY_DEPTH = 32
DEFAULT_TIMED_STEPS = 5
_adapter = cache(TypeAdapter)
_ADVICE = {
    "list_type": 'a list of arguments, such as [train.py, --steps, "10"]; no shell reads it',
    "dict_type": "names with values",
    "model_type": "names with values",
}
"""By the type of pydantic's error. A validator here raises a `ValueError` with the words that follow the key."""


def validate(kind: Any, given: Any, key: str = "") -> Any:
    """`given` as a `kind`, or an error that names the first wrong key, below `key`, and what to give instead."""
    try:
        return _adapter(kind).validate_python(given)
    except ValidationError as error:
        faults = error.errors(include_url=False)
    # A misspelt key is often the cause of other faults.
    fault = min(faults, key=lambda each: each["type"] != "extra_forbidden")
    path = fault["loc"]
    if fault["type"] == "extra_forbidden":
        for name in path[:-1]:
            kind = kind.model_fields[name].annotation
        values.table(_key_at(key, path[:-1]), {path[-1]: None}, kind.model_fields)
    if fault["type"] == "invalid_key" or path[-1:] == ("[key]",):
        key = f"a key in {_key_at(key, path[: -1 if fault['type'] == 'invalid_key' else -2]) or 'the config'}"
    else:
        key = _key_at(key, path)
    if fault["type"] == "value_error":
        raise Error(f"{key}{fault['ctx']['error']}")
    values.refuse(key, fault["input"], _ADVICE.get(fault["type"], "text, in quotes"))


def _key_at(key: str, path: tuple[int | str, ...]) -> str:
    return (key + "".join(f"[{each}]" if isinstance(each, int) else f".{each:.80}" for each in path)).lstrip(".")


def _read_by(reader: Callable[[str, Any], Any]) -> BeforeValidator:
    """One of the readers that all of apir's files share."""

    def read(given: Any) -> Any:
        try:
            return reader("", given)
        except Error as error:
            raise ValueError(error) from None

    return BeforeValidator(read)


def _or_give(advice: str) -> WrapValidator:
    """Advice in place of pydantic's own words, for the constraints that stand before it."""

    def check(given: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(given)
        except ValidationError:
            raise ValueError(f" is {'empty' if given is None else reprlib.repr(given)}; give {advice}") from None

    return WrapValidator(check)


def _one_group(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f" is no regular expression: {error}") from None
    if groups != 1:
        advice = "give one group around the number, as in 'speed: ([0-9.]+)'; (?:...) is none"
        raise ValueError(f" is {pattern!r:.80}; {advice}")
    return pattern


def _host_and_port(given: Any) -> tuple[str, str] | None:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]+)", str(given).strip())
    return (found[1] or found[2], found[3]) if found else None


def _job_value(key: str, given: Any) -> Any:
    listed = values.plain_values(key, given if isinstance(given, list) else [given])
    return listed if isinstance(given, list) else listed[0]


_NUMBER = BeforeValidator(values.number)
Count = Annotated[int, Field(ge=1, le=values.MAX_COUNT), _NUMBER, _or_give("a whole number from 1 up")]
CountFromZero = Annotated[int, Field(ge=0, le=values.MAX_COUNT), _NUMBER, _or_give("a whole number from 0 up")]
Ranks = Annotated[int, Field(ge=1, le=MAX_RANKS), _NUMBER, _or_give(f"a whole number from 1 to {MAX_RANKS}")]
Switch = Annotated[bool, BeforeValidator(values.word), _or_give("true or false")]
Seconds = Annotated[float, _read_by(values.seconds)]
Bytes = Annotated[int, _read_by(values.size)]
Unit = Annotated[int, _read_by(lambda key, given: values.BYTES[values.choice(key, given, values.BYTES)])]
HostAndPort = Annotated[
    tuple[str, Annotated[int, Field(ge=1, le=65535)]],
    BeforeValidator(_host_and_port),
    _or_give("the first node's host and a port from 1 to 65535, as in first-node:29400"),
]
Text = Annotated[
    StrictStr,
    Field(pattern=r"^[^\x00]*$"),
    BeforeValidator(lambda given: values.text_of(given) if isinstance(given, bool) else given),
    _or_give("text, in quotes if it has braces or brackets"),
]
Pattern = Annotated[Text, AfterValidator(_one_group)]
Arguments = Annotated[list[Text], Field(strict=True, fail_fast=True)]
VariableName = Annotated[
    StrictStr, Field(pattern="^[A-Za-z_][A-Za-z0-9_]*$"), _or_give("the name of an environment variable")
]
DottedKey = Annotated[
    StrictStr,
    Field(pattern=rf"^[^.\x00]+(\.[^.\x00]+){{0,{MAX_KEY_DEPTH - 1}}}$"),
    _or_give(f"text of at most {MAX_KEY_DEPTH} names with dots between, such as trainer.max_steps"),
]
Assignments = dict[DottedKey, Annotated[Any, _read_by(_job_value)]]
"""Keys of the job's own config, with their new values."""
Direction = Annotated[
    Literal["min", "max"],
    BeforeValidator(lambda given: values.word(given).removesuffix("imize")),
    _or_give("one of min, max"),
]
_AUTO_IS_NONE = BeforeValidator(lambda given: None if values.word(given) == "auto" else given)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    none_is_a_value: ClassVar[tuple[str, ...]] = ()
    """The keys where `none` could mean something other than the default."""

    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, given: Any) -> Any:
        """A key that is left empty, or is `none`, has its default."""

        def is_blank(name: Any, value: Any) -> bool:
            is_none = values.word(value) == "none" and name not in cls.none_is_a_value
            return name in cls.model_fields and (value is None or is_none)

        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if not is_blank(name, value)}


class ModelSizes(_Section):
    """Sizes that the job can only shard evenly."""

    layers: Count | None = None
    heads: Count | None = None
    kv_heads: Count | None = None
    hidden_size: Count | None = None
    vocab_size: Count | None = None
    sequence_length: Count | None = None


class JobConfigSection(_Section):
    none_is_a_value = ("path", "flag")
    path: Text | None = None
    flag: Any = None
    keys: dict[StrictStr, Any] = {}


class MetricSection(_Section):
    none_is_a_value = ("name", "warmup")
    pattern: Pattern | None = None
    """Without one, apir times the steps inside the job."""
    direction: Direction = "min"
    name: Text | None = None
    warmup: CountFromZero = 2
    steps: Count | None = None
    memory_pattern: Pattern | None = None
    memory_unit: Unit = 1

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.pattern and "direction" not in self.model_fields_set:
            raise Error("metric.pattern needs metric.direction: max for a rate, or min for a time")
        if self.memory_pattern and "memory_unit" not in self.model_fields_set:
            raise Error("metric.memory_pattern needs metric.memory_unit, such as MiB or GB")
        if not self.pattern and self.direction == "max":
            raise Error("metric.direction is max, but without metric.pattern the metric is the time of a step")
        return self

    @property
    def measured_steps(self) -> int | None:
        """After so many the trial is stopped. With None it runs to its end."""
        return self.steps or (None if self.pattern else DEFAULT_TIMED_STEPS)


class LimitsSection(_Section):
    none_is_a_value = ("trial_time",)
    trials: Count | None = None
    trial_time: Seconds = 1800.0
    total_time: Seconds | None = None
    memory: Bytes | None = None


class RunSection(_Section):
    """What only the trials, or only the final run, are given."""

    args: Arguments = []
    env: dict[VariableName, Text] = {}
    set: Assignments = {}


class TrialSection(RunSection):
    none_is_a_value = ("writable",)
    writable: Annotated[Arguments, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = []


class FinalSection(RunSection):
    run: Annotated[Switch, BeforeValidator(lambda given: given or False)] = False


class ConfigFile(_Section):
    none_is_a_value = ("directory", "search", "prune", "predict", "apir")
    version: Any = VERSION
    command: Arguments = []
    directory: Text = "."
    env: dict[VariableName, Text] = {}
    launcher: Arguments = []
    nodes: Ranks = 1
    devices_per_node: Annotated[Ranks | None, _AUTO_IS_NONE] = None
    master: HostAndPort | None = None
    node_timeout: Seconds = 120.0
    batch_size: Count | None = None
    model: ModelSizes = ModelSizes()
    search: Any = "auto"
    flags: dict[StrictStr, Any] = {}
    """What an entry may be depends on the values that its setting takes, as with `job_config.keys`."""
    job_config: JobConfigSection = JobConfigSection()
    apir: Annotated[Switch | None, _AUTO_IS_NONE] = None
    predict: Switch = True
    metric: MetricSection = MetricSection()
    objective: Any = Objective.goal
    fastest: Any = Objective.fastest
    limits: LimitsSection = LimitsSection()
    prune: Any = None
    trial: TrialSection = TrialSection()
    final: FinalSection = FinalSection()
