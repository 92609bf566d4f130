"""The strict base model and the field types that every stored format is built from."""

import base64
from typing import Annotated

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer


class Frozen(BaseModel):
    """Immutable, and strict about what it is built from."""

    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


def _unpack(value: object) -> object:
    if isinstance(value, str):
        return tuple(np.frombuffer(base64.b64decode(value, validate=True), "<f4").tolist())
    return value


def _pack(values: tuple[float, ...]) -> str:
    return base64.b64encode(np.array(values, "<f4").tobytes()).decode()


Float32s = Annotated[tuple[float, ...], BeforeValidator(_unpack), PlainSerializer(_pack)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Share = Annotated[float, Field(ge=0, le=1)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Hotkey = Annotated[str, Field(pattern=r"^[0-9A-Za-z]{1,64}$")]
