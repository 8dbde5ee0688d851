"""Keeps a spreadsheet from running exported text as a formula.

An export puts an apostrophe before text such as `=1+1`, and an import of that export takes it off again.
"""

import re

# Text that already has such apostrophes gets one more, so that taking one off always gives the text back.
_FORMULA = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")


def escape_formula(text: str) -> str:
    if _FORMULA.match(text):
        return f"'{text}"
    return text


def unescape_formula(cell: str) -> str:
    if cell.startswith("'") and _FORMULA.match(cell):
        return cell[1:]
    return cell
