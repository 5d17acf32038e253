from django.db import migrations


def relabel_rule_declarations(apps, schema_editor):
    """`Declaration.model_label` names the app of a model, and `Rule` moved from catalog to policies."""
    declarations = apps.get_model("provisioning", "Declaration").objects.using(schema_editor.connection.alias)
    declarations.filter(model_label="catalog.Rule").update(model_label="policies.Rule")


class Migration(migrations.Migration):
    dependencies = [("provisioning", "0002_rename_fields"), ("policies", "0001_move_models")]

    operations = [migrations.RunPython(relabel_rule_declarations)]
