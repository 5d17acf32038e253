"""The functions that CEL conditions can call. Each returns false for input that it cannot parse completely."""

from collections.abc import Callable
from typing import Any

from cel_expr_python import cel

from policies.functions import addresses, paths, shell, sql


def build_extension() -> Any:
    """Return the extension to pass to `cel.NewEnv(extensions=...)`."""
    text, text_list = cel.Type.STRING, cel.Type.List(cel.Type.STRING)
    return cel.CelExtension(
        "countersign",
        functions=[
            _declare_predicate("sql.isReadOnly", sql.is_read_only, text),
            _declare_predicate("path.within", paths.is_within, text, text),
            _declare_predicate("shell.matches", shell.matches_patterns, text, text_list),
            _declare_predicate("email.inDomains", addresses.is_in_domains, text, text_list, accepts_list=True),
            _declare_predicate("url.inHosts", addresses.is_in_hosts, text, text_list, accepts_list=True),
        ],
    )


def _declare_predicate(name: str, predicate: Callable[..., bool], *parameters: Any, accepts_list: bool = False) -> Any:
    """With `accepts_list`, the first parameter may also be a list of strings."""

    def call_predicate(*values: Any) -> bool:
        # CEL does not check the item type of a list that comes from the arguments.
        items = (item for value in values if not isinstance(value, str) for item in value)
        return all(isinstance(item, str) for item in items) and predicate(*values)

    signatures = [parameters]
    if accepts_list:
        signatures.append((cel.Type.List(cel.Type.STRING), *parameters[1:]))
    overloads = [
        cel.Overload(f"{name}_{index}", return_type=cel.Type.BOOL, parameters=signature, impl=call_predicate)
        for index, signature in enumerate(signatures)
    ]
    return cel.FunctionDecl(name, overloads)
