"""The bodies of requests and answers, and their limits."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, Field, RootModel, TypeAdapter, ValidationError

MAX_BODY, MAX_SLATE, MAX_TEXT = 2**20, 100, 200

_Id = (
    Annotated[str, Field(min_length=1, max_length=MAX_TEXT)]
    | Annotated[int, Field(ge=-(2**127), lt=2**128)]
)
_dump = TypeAdapter[Any](Any).serializer.to_json


class _Strict(BaseModel):
    """A misspelt field is refused, and not passed over."""

    model_config = ConfigDict(extra="forbid", strict=True)


class Asked(_Strict):
    context: Any = Field(None, description="What is known of the request, if the model takes it.")
    arm_context: Any = Field(None, description="The candidates' features, if it takes those.")
    among: list[str | int] | None = Field(None, description="The candidates. By default, all.")
    k: Annotated[int, Field(ge=1, le=MAX_SLATE)] | None = Field(
        None, description="The length of a slate."
    )
    id: _Id | None = Field(None, description="Your own id, which makes a retry safe.")


class Decided(BaseModel):
    id: str | int
    arm: str | int = Field(description="The arm to serve, or the first of a slate.")
    probability: float = Field(description="The chance that it had.")
    arms: list[str | int] = Field([], description="With k, the slate.")
    probabilities: list[float] = Field([], description="With k, each one's chance of its place.")


class Reported(_Strict):
    id: _Id = Field(description="The decision's.")
    reward: Any = Field(description="A number, or a list or an object if the model takes that.")
    arm: str | int | None = Field(None, description="Which arm of a slate.")


class Learnt(BaseModel):
    learnt: bool = Field(description="False for a repeat, or for one that comes too late.")


class Constants(RootModel[dict[str, Any]]):
    """The arm's entry of each of the model's `arm_params`."""

    root: dict[str, Any] = Field(default_factory=dict)


class Changed(BaseModel):
    arm: str | int
    changed: bool = Field(description="False if it was so already.")


def described(body: type[BaseModel], example: Any) -> dict[str, Any]:
    """For OpenAPI. The routes read their bodies themselves, to stop at the limit."""
    content = {"schema": body.model_json_schema(), "example": example}
    return {"requestBody": {"content": {"application/json": content}}}


async def read[T: BaseModel](request: Request, body: type[T]) -> T:
    text, more = bytearray(), True
    is_too_long = int(request.headers.get("content-length", 0)) > MAX_BODY
    while more and not is_too_long:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(400, "The body was cut short.")
        text += message.get("body", b"")
        more, is_too_long = message.get("more_body", False), len(text) > MAX_BODY
    if is_too_long:
        raise HTTPException(413, f"A body may have at most {MAX_BODY:,} bytes.")
    # Another site's page can send any other type, or none, without the browser asking first.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json" and (kind or text):
        raise HTTPException(415, "Send JSON, with the header Content-Type: application/json.")
    try:
        return body.model_validate_json(text or b"{}")
    except ValidationError as error:
        raise _explained(error) from None


def _explained(error: ValidationError) -> HTTPException:
    first, *others = error.errors(include_input=False)
    if first["type"] == "json_invalid":
        return HTTPException(400, f"The body is not valid JSON: {first['ctx']['error']}.")
    # A field that may have either of two types has an error for each.
    reasons = dict.fromkeys(x["msg"] for x in (first, *others) if x["loc"][:1] == first["loc"][:1])
    subject = f"The field {first['loc'][0]!r:.80}" if first["loc"] else "The body"
    return HTTPException(422, f"{subject} is wrong: {', or '.join(reasons).lower()}.")


def answer(data: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """As JSON, with null for a number that is not finite."""
    return Response(_dump(data), status, headers, "application/json")
