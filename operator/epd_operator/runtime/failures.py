"""Turns a failed API call into a result, so that it stops nothing else."""

from collections.abc import Awaitable
from typing import TypeVar

from epd_operator.errors import ApiError
from epd_operator.reasons import Failure, Problem, Reason, Task

T = TypeVar("T")


async def attempt(purpose: str, call: Awaitable[T], holds_up: Task | None = None) -> T | Failure:
    """`purpose` completes "The API server refused to".

    A server that gives no answer still raises, since every further call would wait as long.
    """
    try:
        return await call
    except ApiError as error:
        if error.status == 0:
            raise
        is_outage = error.status >= 500 or not error.is_refusal
        return Failure(purpose, refusal(purpose, str(error)), holds_up, error.is_refusal, is_outage)


def refusal(purpose: str, answer: str) -> Problem:
    # The object's name is cut, so that the message stays the same from one try to the next.
    answer = answer.rpartition("is forbidden: ")[2].strip().rstrip(".")
    message = f"The API server refused to {purpose}: {answer}."
    if "exceeded quota" in answer or "failed quota" in answer:
        return Problem(Reason.QUOTA_EXCEEDED, f"{message} Raise the quota, or ask for less.")
    return Problem(Reason.REFUSED, message)
