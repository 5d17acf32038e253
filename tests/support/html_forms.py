"""Parse the POST forms of a rendered page and submit them as a browser does."""

from dataclasses import dataclass, field, replace
from html.parser import HTMLParser
from urllib.parse import urldefrag, urlencode, urljoin


@dataclass(frozen=True)
class HtmlForm:
    """A form together with one of its submit buttons."""

    page_url: str
    action: str
    button: str
    values: dict = field(default_factory=dict)

    def fill(self, **values):
        lists = {name: value if isinstance(value, list) else [value] for name, value in values.items()}
        return replace(self, values=self.values | lists)

    def submit(self, client, headers=None, **options):
        body, headers = urlencode(self.values, doseq=True), {"Referer": self.page_url} | (headers or {})
        return client.post(self.action, body, "application/x-www-form-urlencoded", headers=headers, **options)


class FormParser(HTMLParser):
    def __init__(self, page_url, html):
        super().__init__()
        self.page_url, self.forms, self.htmx_forms = page_url, [], []
        self.form = self.control = None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if tag == "form" and attributes.get("method") == "post":
            self.form, self.values, self.buttons = attributes, {}, []
        elif self.form is None:
            return
        elif tag in ("button", "select", "textarea"):
            self.control = attributes | {"text": ""}
        elif tag == "option" and self.control and "name" in self.control:
            if "selected" in attributes or self.control["name"] not in self.values:
                self.values[self.control["name"]] = [attributes.get("value", "")]
        elif tag == "input" and "name" in attributes and "disabled" not in attributes:
            is_checkable = attributes.get("type") in ("checkbox", "radio")
            if "checked" in attributes or not is_checkable:
                self.values.setdefault(attributes["name"], []).append(attributes.get("value", "on" * is_checkable))

    def handle_data(self, data):
        if self.control:
            self.control["text"] += data

    def handle_endtag(self, tag):
        if self.control and tag in ("button", "select", "textarea"):
            if tag == "textarea" and "name" in self.control:
                self.values[self.control["name"]] = [self.control["text"].removeprefix("\n")]
            elif tag == "button" and self.control.get("type", "submit") == "submit":
                self.buttons.append(self.control)
            self.control = None
        elif tag == "form" and self.form is not None:
            for element in (self.form, *self.buttons):
                if "hx-post" in element:
                    action, name = self.resolve_url(element["hx-post"]), element.get("name")
                    pressed = {name: [element.get("value", "")]} if name else {}
                    self.htmx_forms.append(HtmlForm(self.page_url, action, "", self.values | pressed))
            for button in self.buttons:
                action = self.resolve_url(button.get("formaction", self.form.get("action")))
                pressed = {button["name"]: [button.get("value", "")]} if "name" in button else {}
                label = " ".join(button["text"].split())
                self.forms.append(HtmlForm(self.page_url, action, label, self.values | pressed))
            self.form = None

    def resolve_url(self, url):
        return urldefrag(urljoin(self.page_url, url or "")).url


def parse_page(response):
    return FormParser(f"http://testserver{response.wsgi_request.get_full_path()}", response.text)


def find_form(response, button):
    """The first form of `response` with a submit button whose label starts with `button`."""
    forms = parse_page(response).forms
    matching = [form for form in forms if form.button.startswith(button)]
    assert matching, f"no button {button!r} among {[form.button for form in forms]}"
    return matching[0]


def open_form(client, path, button):
    return find_form(client.get(path, follow=True), button)
