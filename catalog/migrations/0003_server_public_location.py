import re

from django.db import migrations, models


def remove_defaults(text):
    return re.sub(r"(\$\{(?:env:)?[^}:]+):-[^}]*\}", r"\1}", text)


def mask_address(address):
    origin, rest = re.findall(r"(?s)((?:[A-Za-z]+://)?[^/?#]*)(.*)", remove_defaults(address))[0]
    return f"{origin}{rest}" if rest in ("", "/") else f"{origin}/***"


def mask_argument(argument):
    argument = remove_defaults(argument)
    return argument if re.fullmatch(r"\$\{(?:env:)?[^}:]+\}", argument) else "***"


def mask_as_written(apps, schema_editor):
    """Mask `as_written`, which 0.1.0 stored partly unmasked, in each server and in its declaration."""

    def mask_values(values, address):
        return [mask_address(value) if address else mask_argument(value) for value in values]

    for server in apps.get_model("catalog", "Server").objects.all():
        server.as_written = mask_values(server.as_written, server.address)
        server.save(update_fields=["as_written"])
    for declaration in apps.get_model("catalog", "Declaration").objects.filter(model_label="catalog.Server"):
        if values := declaration.stored.get("as_written"):
            declaration.stored["as_written"] = mask_values(values, declaration.stored.get("address"))
            declaration.save(update_fields=["stored"])


class Migration(migrations.Migration):
    dependencies = [("catalog", "0002_upstream_sessions")]

    operations = [
        migrations.AddField(model_name="server", name="public_location", field=models.BooleanField(default=False)),
        migrations.RunPython(mask_as_written, migrations.RunPython.noop),
    ]
