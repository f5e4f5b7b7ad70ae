"""A docstring, split into what describes the tool and what describes each parameter."""

import re

# Cut out by hand, because the parser drops the sections that it does not know, such as "Note:".
_PARAMETER_SECTION = re.compile(
    r"^(?:Args|Arguments|Parameters|Params):\n(?:[ \t].*\n|\n)*"  # Google
    r"|^Parameters\n-{3,}\n(?:(?!.+\n-{3,}\n).*\n)*"  # NumPy
    r"|^:(?:param|type) .*\n(?:[ \t].*\n)*",  # Sphinx
    re.MULTILINE,
)


def split_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    rest, sections = _PARAMETER_SECTION.subn("", docstring + "\n")
    if not sections:
        return docstring, {}
    import docstring_parser

    parameters = docstring_parser.parse(docstring).params
    descriptions = {each.arg_name: each.description for each in parameters if each.description}
    return (rest.strip() if descriptions else docstring), descriptions
