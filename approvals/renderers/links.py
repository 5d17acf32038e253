"""Comparison of a link's label with its target."""

import re
from urllib.parse import urlsplit

from approvals.renderers.context import RenderWarning, WarningCode

HOST_NAME = re.compile(r"(?<![\w.-])[\w-]++(?:\.[\w-]++)++")


def _normalize_address(address: str) -> str:
    return re.sub(r"^(https?://|mailto:|tel:)", "", address.strip()).removesuffix("/")


def _get_host(target: str) -> str:
    if target.startswith("mailto:"):
        return target.partition("?")[0].rpartition("@")[2].lower()
    try:
        # Browsers treat a backslash as a slash, and `urlsplit` does not.
        return (urlsplit(target.strip().replace("\\", "/")).hostname or "").removeprefix("www.")
    except ValueError:
        return ""


def check_link(label: str, target: str) -> RenderWarning | None:
    if _normalize_address(label) == _normalize_address(target):
        return None
    label_hosts = [host.lower().removeprefix("www.") for host in HOST_NAME.findall(label) if not host[-1].isdigit()]
    if label_hosts and _get_host(target) not in label_hosts:
        return RenderWarning(WarningCode.LINK_HOST_DIFFERS, "A link's label names one site and its target is another.")
    return RenderWarning(WarningCode.LINK_LABEL_DIFFERS, "A link's label differs from its target, shown beside it.")
