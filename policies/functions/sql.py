"""`sql.isReadOnly`: whether a text is one statement that cannot write or lock in PostgreSQL, MySQL or SQLite.

The database is unknown, so the text must consist of tokens on whose boundaries all three lexers agree. Function calls
are found in those tokens, because the parser renames functions and tolerates syntax that it does not model. What the
database itself defines (views, operators, overloads of built-in functions) is not visible here.
"""

import re
from typing import NamedTuple

from policies.functions.sql_vocabulary import FORBIDDEN_WORDS, PARENTHESIZED_KEYWORDS, PURE_FUNCTIONS

MAX_STATEMENT_LENGTH = 65_536
MAX_TOKEN_COUNT = 4000

_TOKEN = re.compile(
    r"""
    (?P<space>[ \t\r\n]++
        # MySQL needs whitespace after the dashes, and only PostgreSQL ends the comment at a lone carriage return.
        | --(?:[ \t][^\r\n]*+)?(?=\r?\n|\Z)
        # Only PostgreSQL nests comments. MySQL and MariaDB execute those that start with !, M! or +.
        | /\*(?![!+]|[Mm]!)(?>(?:(?!/\*|\*/).)*)\*/)
    # Whether a backslash escapes a quote depends on the database and its settings.
    | (?P<string>'(?>(?:[^'\\]|''|\\(?!'))*)')
    # A backtick is an operator in PostgreSQL, which therefore lexes what is between two of them.
    | (?P<quoted>"(?>(?:[^"\\]|"")+)"|`[\w ]++`)
    | (?P<number>(?>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)(?![\w$]))
    | (?P<word>[^\W\d]\w*+(?!\$))
    # SQLite reads a variable and a parenthesized suffix, quotes included, as one token.
    | (?P<parameter>\$[0-9]++(?![\w$(]|(?>(?:::\w*+)+)[($]))
    | (?P<symbol>::(?!:)|@>|(?:<@|@@)(?=[ \t\r\n])|-(?!-)|/(?!\*)|[(),.;\[\]+*%<>=!~^&|?])
    """,
    re.VERBOSE | re.DOTALL,
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]")

# These two match the lower-case tokens, each followed by one space.
_EXPLAIN_PREFIX = re.compile(
    r"explain (?:query plan |format = \w+ |(?:analyze )?(?:verbose )?(?!\( )"
    r"|\( (?:(?:analyze|verbose|costs|settings|buffers|wal|timing|summary|format) (?:\w+ )?(?:, )?){1,8}\) )"
)
_INTROSPECTION = re.compile(
    r"show (?:(?:\w+ )(?:\. \w+ )?|(?:full )?(?:tables|columns|indexes|index) (?:(?:from|in) [\w`]+ )*"
    r"|create table [\w`]+ )"
    r"|(?:describe|desc) [\w`]+ (?:\. [\w`]+ )?"
    r"|pragma (?:table_info|table_xinfo|index_list|index_info|foreign_key_list) \( [\w'\"]+ \) "
)


class Token(NamedTuple):
    kind: str
    text: str  # in lower case, if it is ASCII
    start: int
    end: int


def is_read_only(text: str) -> bool:
    tokens = _tokenize_sql(text)
    if tokens and tokens[-1].text == ";":
        tokens.pop()
    if not tokens:
        return False
    normalized = "".join(f"{token.text} " for token in tokens)
    if _INTROSPECTION.fullmatch(normalized):
        return True
    if prefix := _EXPLAIN_PREFIX.match(normalized):
        tokens = tokens[prefix[0].count(" ") :]
    if not tokens or tokens[0].text not in ("select", "with", "values", "(") or _has_forbidden_token(tokens):
        return False
    from policies.functions import sql_parser  # importing sqlglot is slow

    # Comments are blanked, so that the parser sees these tokens only, at the same offsets.
    offsets = [0, *(token.end for token in tokens)]
    statement = "".join(text[t.start : t.end].rjust(t.end - offset) for t, offset in zip(tokens, offsets, strict=False))
    query = sql_parser.parse_query(statement)
    return (
        query is not None
        and not sql_parser.has_attribute_call(query)
        and not _has_unknown_call(tokens, sql_parser.get_alias_offsets(query))
    )


def _tokenize_sql(text: str) -> list[Token]:
    """Return the tokens, or an empty list if `text` is too long or the three lexers could disagree on it."""
    if len(text) > MAX_STATEMENT_LENGTH or _CONTROL_CHARACTER.search(text):
        return []
    tokens: list[Token] = []
    offset, in_brackets = 0, False
    while offset < len(text):
        match = _TOKEN.match(text, offset)
        if not match or len(tokens) > MAX_TOKEN_COUNT:
            return []
        value, offset = match[0], match.end()
        if value in ("[", "]"):
            in_brackets = value == "["
        elif in_brackets and "]" in value:  # SQLite ends a bracketed name there, even in a string or comment
            return []
        if match.lastgroup != "space":
            tokens.append(Token(match.lastgroup or "", value.lower() if value.isascii() else value, *match.span()))
    return tokens


def _has_forbidden_token(tokens: list[Token]) -> bool:
    callers = [""]  # the token before each open parenthesis
    for index, token in enumerate(tokens):
        previous = tokens[index - 1] if index else Token("", "", 0, 0)
        if token.text == ";" or token.text in FORBIDDEN_WORDS:
            return True
        if token.text == "(":
            callers.append(previous.text)
        elif token.text == ")":
            callers.pop()
            if not callers:
                return True
        elif token.text == "for":  # FOR SHARE locks, and NEXT VALUE FOR advances a sequence
            if callers[-1] not in ("substring", "overlay") or previous.kind != "number":
                return True
        elif token.text == "." and previous.kind not in ("word", "quoted"):  # PostgreSQL reads `(1).f` as `f(1)`
            return True
    return False


def _has_unknown_call(tokens: list[Token], alias_offsets: set[int]) -> bool:
    texts = [token.text for token in tokens]
    for index, name in enumerate(tokens[:-1]):
        if texts[index + 1] != "(" or (name.kind == "symbol" and name.text != "]"):
            continue
        previous = texts[index - 1] if index else ""
        if previous == ".":
            is_known = texts[index - 2] == "pg_catalog" and name.text in PURE_FUNCTIONS
        elif name.start in alias_offsets:  # a column list, as in `WITH totals (amount) AS`
            is_known = previous in ("with", "recursive", "as", ",", ")", "ordinality")
        else:
            is_known = name.text in PURE_FUNCTIONS or name.text in PARENTHESIZED_KEYWORDS
        if not is_known:
            return True
    return False
