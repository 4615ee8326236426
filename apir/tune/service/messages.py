"""The requests' fields and limits. Other fields are ignored."""

from __future__ import annotations

from collections import Counter
from typing import Annotated, TypeVar

from fastapi import HTTPException
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from apir.tune.online.settings import DTYPES, MAX_BUCKET_SIZE, Gradient, Model, Setting

MAX_TENSORS = 20_000
MAX_SPANS = 100_000


def _printable(name: str) -> str:
    if not name.isprintable():
        raise ValueError("a name must be printable")
    return name


def _known(dtype: str) -> str:
    if dtype not in DTYPES:
        raise ValueError(f"{dtype[:20]!r} is not one of {', '.join(DTYPES)}")
    return dtype


Name = Annotated[str, Field(min_length=1, max_length=512), AfterValidator(_printable)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Size = Annotated[int, Field(ge=1, le=MAX_BUCKET_SIZE)]


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())


class _TensorInfo(_Fields):
    name: Name
    num_elements: Annotated[int, Field(ge=0, le=2**48)]
    dtype: Annotated[str, AfterValidator(_known)]
    group: Count = 0
    max_bucket_size: Size = MAX_BUCKET_SIZE


class _Hyperparameters(_Fields):
    bucket_size: Annotated[int, Field(ge=0, le=MAX_BUCKET_SIZE)] = 0
    """A client that has had no advice yet sends 0."""
    is_hierarchical_reduce: bool | None = None

    def over(self, setting: Setting) -> Setting:
        way = self.is_hierarchical_reduce
        return Setting(self.bucket_size or setting.bucket_size, setting.is_hierarchical_reduce if way is None else way)


class _BucketEntry(_Fields):
    name: Name


class _UsedHyperparameters(_Hyperparameters):
    buckets: list[list[_BucketEntry]] = []


class _TraceSpan(_Fields):
    tensor_name: Name
    start_time: int | float


class _JobMessage(_Fields):
    model_name: Name
    job_id: Annotated[str, Field(max_length=128)] = ""


class Registration(_JobMessage):
    tensor_list: Annotated[list[_TensorInfo], Field(min_length=1, max_length=MAX_TENSORS, fail_fast=True)]
    whether_to_bucket: bool = True
    whether_to_tune_hierarchy: bool = True
    default_hyperparameters: _Hyperparameters = _Hyperparameters()

    def model(self) -> Model:
        [(name, count)] = Counter(each.name for each in self.tensor_list).most_common(1)
        if count > 1:
            raise HTTPException(422, f"tensor_list has the name {name!r} {count} times")
        default = self.default_hyperparameters.over(Setting())
        if not self.whether_to_bucket:
            default = default._replace(bucket_size=MAX_BUCKET_SIZE)
        gradients = tuple(Gradient(**vars(each)) for each in self.tensor_list)
        return Model(gradients, default, self.whether_to_bucket, self.whether_to_tune_hierarchy)


class AdviceRequest(_JobMessage):
    rank: Count
    train_iter: Count


class MetricsReport(AdviceRequest):
    speed: Annotated[float, Field(ge=-1e100, le=1e100)]
    hyperparameters: _UsedHyperparameters

    def check_against(self, model: Model) -> None:
        """The job would take buckets that lack some of its tensors, and never reduce those."""
        used = {each.name for bucket in self.hyperparameters.buckets for each in bucket}
        if unknown := used - {each.name for each in model.gradients}:
            raise HTTPException(409, f"{min(unknown)!r} is not registered; another job may have this model_name")


class ExecutionOrder(_Fields):
    model_name: Name | None = None
    """Bagua sends none."""
    spans: Annotated[list[_TraceSpan], Field(max_length=MAX_SPANS, fail_fast=True)]

    def names(self) -> list[str]:
        return [each.tensor_name for each in sorted(self.spans, key=lambda each: each.start_time)]


_Message = TypeVar("_Message", bound=_Fields)


def parse(body: bytes, kind: type[_Message]) -> _Message:
    """The parser itself refuses more than 200 levels of nesting."""
    try:
        document = from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise HTTPException(422, "the body must be a JSON object")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        faults = error.errors(include_url=False, include_input=False)[:5]
        causes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in faults)
        raise HTTPException(422, "; ".join(causes)) from None
