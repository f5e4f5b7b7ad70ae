"""How the policy says no while code runs."""

_made: list[BaseException] = []


class Refused(BaseException):
    """Code that caught this would go on to a result that CPython does not give, so the step fails even then."""

    __module__ = "builtins"


def refusal(message: str) -> Refused:
    refused = Refused(message)
    if not _made:
        _made.append(refused)
    return refused


def forget_refusals() -> None:
    _made.clear()


def raise_if_refused() -> None:
    if _made:
        raise _made.pop()
