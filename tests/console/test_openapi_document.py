"""The names in the OpenAPI document, from which users generate clients."""

from collections import defaultdict
from enum import Enum
from typing import get_args

from pydantic import BaseModel

from console.rest import ROUTERS, api


def collect_schema_classes(annotation, classes):
    """Add each model and enumeration that `annotation` refers to, directly or through fields, to `classes`."""
    for argument in get_args(annotation):
        collect_schema_classes(argument, classes)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel | Enum) and annotation not in classes:
        classes.add(annotation)
        for field in getattr(annotation, "model_fields", {}).values():
            collect_schema_classes(field.annotation, classes)


def test_operation_ids_are_unique_and_depend_only_on_the_method_and_path():
    paths = api.get_openapi_schema(path_prefix="/")["paths"]
    ids = {(method, path): spec["operationId"] for path, specs in paths.items() for method, spec in specs.items()}

    assert len(set(ids.values())) == len(ids)
    assert ids["get", "/members"] == "get_members"
    assert ids["put", "/members/{name}/roles/{role}"] == "put_members_by_name_roles_by_role"
    assert ids["post", "/file-mismatches/{pk}/reconcile"] == "post_file_mismatches_by_pk_reconcile"


def test_schema_class_names_are_unique():
    """Components are keyed by class name, so one of two classes with the same name would describe both."""
    classes = set()
    for router in ROUTERS:
        for path_view in router.path_operations.values():
            for operation in path_view.operations:
                for wrapper in (*operation.models, *operation.response_models.values()):
                    for field in getattr(wrapper, "model_fields", {}).values():
                        collect_schema_classes(field.annotation, classes)
    modules_by_name = defaultdict(list)
    for schema_class in classes:
        modules_by_name[schema_class.__name__].append(schema_class.__module__)

    assert {"MemberOut", "RoleOut", "ServiceAccountIn"} <= modules_by_name.keys()
    assert {name: modules for name, modules in modules_by_name.items() if len(modules) > 1} == {}
