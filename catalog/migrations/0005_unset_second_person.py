"""Release 0.1.0 stored an omitted `second_person` as false. As NULL, it excludes requesters from a quorum."""

from django.db import migrations


def unset_second_person(apps, schema_editor):
    apps.get_model("catalog", "Rule").objects.filter(second_person=False).update(second_person=None)
    # Otherwise the difference from what the file last said would be taken for an admin's change.
    for declaration in apps.get_model("catalog", "Declaration").objects.filter(model_label="catalog.Rule"):
        if declaration.stored.get("second_person") is False:
            declaration.stored["second_person"] = None
            declaration.save(update_fields=["stored"])


class Migration(migrations.Migration):
    dependencies = [("catalog", "0004_optional_second_person")]
    operations = [migrations.RunPython(unset_second_person)]
