"""Rebuilds untrusted HTML from constant tags and escaped text. No input attribute reaches the output as one."""

import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

from approvals.renderers.context import RenderContext, UnsupportedValue, WarningCode
from approvals.renderers.links import check_link

MAX_DEPTH = 60
VOID_TAGS = {"area", "base", "br", "col", "embed", "hr", "img", "input", "link", "meta", "source", "track", "wbr"}
ACTIVE_TAGS = {"script", "iframe", "frame", "object", "embed", "form", "base", "svg", "applet"}
HIDDEN_TAGS = {"script", "style", "title", "template", "noscript", "noembed", "noframes", "datalist", "dialog"}
HIDDEN_TAGS |= {"details", "iframe", "object", "canvas", "audio", "video", "rp"}
URL_ATTRIBUTES = ("src", "srcset", "background", "poster", "data", "action", "formaction", "href", "xlink:href")
# The output has only div and span elements, so unbalanced input cannot close the page's own lists or tables.
BLOCK_CLASSES = {
    **dict.fromkeys(("div", "section", "article", "header", "footer", "center", "form", "dl", "dt", "dd"), "block"),
    **dict.fromkeys(("h1", "h2"), "title"),
    **dict.fromkeys(("h3", "h4", "h5", "h6"), "heading"),
    **dict.fromkeys(("thead", "tbody", "tfoot"), "rows"),
    **{tag: tag for tag in ("p", "ul", "ol", "li", "blockquote", "pre", "table", "tr", "td", "th")},
}
INLINE_CLASSES = {"b": "bold", "strong": "bold", "i": "italic", "em": "italic", "u": "underline", "code": "code"}
INLINE_CLASSES |= {"s": "strike", "del": "strike", "strike": "strike", "a": "link"}
IMPLIED_END_TAGS = {"li": {"li"}, "p": {"p"}, "td": {"td", "th"}, "th": {"td", "th"}, "tr": {"td", "th", "tr"}}
HIDING_DECLARATION = re.compile(
    r"(?:^|;)(?:display:none|visibility:(?:hidden|collapse)|mso-hide:all|content-visibility:hidden"
    r"|opacity:(?:0?\.[01]|0(?![.\d])|\d%)|font(?:-size)?:(?:0(?![.\d])|0?\.[0-3]|[0-4](?:\.\d+)?p[xt]|\d%)"
    r"|(?:max-)?(?:height|width):[01](?:px|pt)?(?:[;!]|$)|(?:left|right|top|text-indent|margin[a-z-]*):-\d{3}"
    r"|clip(?:-path)?:|transform:scale[xy]?\(0|color:(?:transparent|rgba\([\d,]+,0\)))|\\"
)
COLOR_ALIASES = {"white": "#ffffff", "rgb(255,255,255)": "#ffffff", "black": "#000000", "rgb(0,0,0)": "#000000"}


def _normalize_css(css: str) -> str:
    return re.sub(r"/\*.*?(?:\*/|\Z)|\s+", "", css.lower(), flags=re.DOTALL)


def _normalize_color(color: str) -> str:
    color = color.lower().removesuffix("!important")
    if len(color) == 4 and color[0] == "#":
        return "#" + "".join(digit * 2 for digit in color[1:])
    return COLOR_ALIASES.get(color, color)


def _find_hiding_selectors(source: str) -> set[str]:
    """Return the class and ID selectors of the style sheet rules that hide content."""
    selectors: set[str] = set()
    for sheet in re.findall(r"<style\b(.*?)(?:</style|\Z)", source, re.DOTALL | re.IGNORECASE):
        for rule in _normalize_css(sheet).split("}"):
            selector, _, declarations = rule.rpartition("{")
            if HIDING_DECLARATION.search(declarations):
                selectors.update(re.findall(r"[.#][\w-]+", selector))
    return selectors


@dataclass
class OpenElement:
    tag: str
    end_html: str = ""
    background: str = "#ffffff"
    is_hidden: bool = False
    link_target: str | None = None
    label_parts: list[str] = field(default_factory=list)
    next_item_number: int = 1


class PreviewParser(HTMLParser):
    def __init__(self, source: str, context: RenderContext) -> None:
        super().__init__()
        self.source = source
        self.context = context
        self.hiding_selectors = _find_hiding_selectors(source)
        self.parts: list[str] = []
        self.stack = [OpenElement("")]

    def build_html(self) -> str:
        # `close` is quadratic in unterminated markup on some Python versions, so the remainder is handled here.
        # The newline flushes text that ends in a possible character reference.
        self.feed(self.source + "\n")
        self.write_hidden("Unterminated markup", self.rawdata)
        self._close_elements(1)
        if self.context.remaining_bytes <= 0:
            self.parts.append(self.context.format_truncation("Further content"))
        return "".join(self.parts)

    def write_hidden(self, label: str, text: str) -> None:
        if text.strip():
            self._warn_hidden()
            self._write_annotation("document-hidden", label, text)

    def _warn_hidden(self) -> None:
        message = "The value has content that its reader may not see. It is marked here."
        self.context.add_warning(WarningCode.HIDDEN_TEXT, message)

    def _write_annotation(self, css_class: str, label: str, text: str) -> None:
        if self.context.remaining_bytes > 0:
            self._write_markup(f'<span class="{css_class}"><span class="document-label">{label}</span> ')
            self.parts.append(self.context.format_text(text.strip(" \n")) + "</span>")

    def _write_markup(self, html: str) -> None:
        self.context.charge_markup(len(html) + len("</span>"))
        self.parts.append(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        # Browsers use the first of duplicate attributes.
        attributes = {name: value or "" for name, value in reversed(attrs)}
        while self.stack[-1].tag in IMPLIED_END_TAGS.get(tag, ()):
            self._close_elements(len(self.stack) - 1)
        self._write_attributes(tag, attributes)
        if self.context.remaining_bytes <= 0:
            return
        if tag in ("br", "hr"):
            self._write_markup(f"<{tag}>")
        elif tag not in VOID_TAGS:
            if len(self.stack) > MAX_DEPTH:
                raise UnsupportedValue(f"elements are nested more than {MAX_DEPTH} deep")
            self._open_element(tag, attributes)

    def handle_startendtag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        # HTML ignores the slash in `<a href="…"/>`: the element stays open.
        self.handle_starttag(tag, attrs)

    def _write_attributes(self, tag: str, attributes: dict[str, str]) -> None:
        has_handler = any(name.startswith("on") for name in attributes)
        is_redirect = attributes.get("http-equiv", "").lower() == "refresh"
        is_script_link = re.sub(r"\s", "", attributes.get("href", "")).lower().startswith(("javascript:", "data:"))
        if tag in ACTIVE_TAGS or has_handler or is_redirect or is_script_link:
            message = "The value has a script, form or embedded content. Nothing was run here."
            self.context.add_warning(WarningCode.ACTIVE_CONTENT, message)
        urls = [attributes[name] for name in URL_ATTRIBUTES if attributes.get(name) and (tag, name) != ("a", "href")]
        for url in urls + re.findall(r"url\(([^)]*+)", attributes.get("style", ""), re.IGNORECASE):
            if url.startswith("data:"):
                url = f"{url[:40]}… ({len(url):,} characters of embedded data)"
            elif not url.startswith("cid:"):
                message = "The value refers to an image or another remote resource. Nothing was loaded here."
                self.context.add_warning(WarningCode.REMOTE_CONTENT, message)
            self._write_annotation("document-resource", "Image" if tag == "img" else "Resource", url)
        for name in ("alt", "title", "value", "placeholder"):
            if attributes.get(name):
                self._write_annotation("document-resource", name.capitalize(), attributes[name])

    def _open_element(self, tag: str, attributes: dict[str, str]) -> None:
        parent = self.stack[-1]
        style = _normalize_css(attributes.get("style", ""))
        declarations = dict(item.partition(":")[::2] for item in style.split(";"))
        background = declarations.get("background-color") or declarations.get("background") or attributes.get("bgcolor")
        element = OpenElement(tag, background=_normalize_color(background or parent.background))
        selectors = {f".{name}" for name in attributes.get("class", "").lower().split()}
        element.is_hidden = bool(
            parent.is_hidden
            or tag in HIDDEN_TAGS
            or "hidden" in attributes
            or HIDING_DECLARATION.search(style)
            or self.hiding_selectors & {*selectors, f"#{attributes.get('id', '').lower()}"}
            or _normalize_color(declarations.get("color") or attributes.get("color", "")) == element.background
        )
        if tag == "a":
            element.link_target = attributes.get("href")
        if re.fullmatch("[0-9]{1,9}", attributes.get("start", "")):
            element.next_item_number = int(attributes["start"])
        if css_class := BLOCK_CLASSES.get(tag) or INLINE_CLASSES.get(tag):
            # The browser closes an open div together with its parent span, so inside a span only spans are written.
            is_div = tag in BLOCK_CLASSES and all(item.end_html != "</span>" for item in self.stack)
            output_tag = "div" if is_div else "span"
            self._write_markup(f'<{output_tag} class="document-{css_class}">')
            element.end_html = f"</{output_tag}>"
        if tag == "li":
            marker = f"{parent.next_item_number}." if parent.tag == "ol" else "•"
            self._write_markup(f'<span class="document-marker">{marker}</span>')
            parent.next_item_number += 1
        self.stack.append(element)

    def handle_endtag(self, tag: str) -> None:
        for depth in range(len(self.stack) - 1, 0, -1):
            if self.stack[depth].tag == tag:
                self._close_elements(depth)
                return

    def _close_elements(self, depth: int) -> None:
        while len(self.stack) > depth:
            element = self.stack.pop()
            self.parts.append(element.end_html)
            target = element.link_target
            if target is not None and (warning := check_link("".join(element.label_parts), target)):
                self.context.add_warning(warning.code, warning.message)
                is_deceptive = warning.code == WarningCode.LINK_HOST_DIFFERS
                self._write_annotation("document-hidden" if is_deceptive else "document-resource", "Links to", target)

    def handle_data(self, data: str) -> None:
        parent = self.stack[-1]
        if parent.is_hidden and data.strip():
            self.write_hidden({"style": "Style sheet", "script": "Script"}.get(parent.tag, "Hidden"), data)
        elif self.context.remaining_bytes > 0:
            for element in self.stack:
                if element.link_target is not None:
                    element.label_parts.append(data)
            self.parts.append(self.context.format_text(data.replace("\r\n", "\n")))

    def handle_comment(self, data: str) -> None:
        self.write_hidden("Comment", data)

    def handle_decl(self, decl: str) -> None:
        if not re.fullmatch(r'doctype html( public "-//w3c//[^"]*"( "[^"]*")?)?', decl, re.IGNORECASE):
            self.write_hidden("Declaration", decl)

    def handle_pi(self, data: str) -> None:
        self.write_hidden("Instruction", data)

    def unknown_decl(self, data: str) -> None:
        self.write_hidden("Declaration", data)
