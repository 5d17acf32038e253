"""Display of invisible and bidirectional characters as their code points."""

import unicodedata

from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe

INVISIBLE_CATEGORIES = {"Cc", "Cf", "Co", "Cn", "Cs", "Zl", "Zp", "Zs"}
# Letters and marks without a glyph: fillers, the grapheme joiner and variation selectors.
BLANK_CODE_POINTS = {
    *(0x34F, 0x115F, 0x1160, 0x17B4, 0x17B5, 0x180B, 0x180C, 0x180D, 0x180F, 0x2800, 0x3164, 0xFFA0),
    *range(0xFE00, 0xFE0F),
    *range(0xE0100, 0xE01F0),
}


def build_code_point_markers(text: str) -> dict[int, str]:
    """Return a `str.translate` table from each invisible character in `text` to its HTML marker."""
    return {
        ord(character): f'<mark class="code-point">U+{ord(character):04X}</mark>'
        for character in set(text) - {" ", "\n", "\t"}
        if unicodedata.category(character) in INVISIBLE_CATEGORIES or ord(character) in BLANK_CODE_POINTS
    }


def escape_visibly(text: str) -> SafeString:
    """Escape `text` and replace its invisible characters with their code points."""
    return mark_safe(str(escape(text)).translate(build_code_point_markers(str(text))))
