"""The tools, fields and operators that the editor of rules and policies requests while it is open."""

from dataclasses import asdict

from django.http import JsonResponse
from django.views.decorators.http import require_GET

from accounts.permissions import MemberRequest, require_roles
from catalog.codes import normalize_code
from catalog.forms import split_patterns
from catalog.tool_search import filter_tools_by_name
from policies.auto_approvals import is_coverable
from policies.condition_builder import CONTEXT_FIELDS, OPERATORS, list_argument_fields
from policies.snapshot import get_snapshot

MAX_LISTED_TOOLS = 50


@require_roles("admin")
@require_GET
def get_builder_options(request: MemberRequest) -> JsonResponse:
    """`tool_codes` selects the fields, `q` filters the listed tools, and `writes` leaves out what no policy covers."""
    snapshot = get_snapshot(request.org.pk)
    patterns = map(normalize_code, split_patterns(request.GET.get("tool_codes", "")))
    selected_codes = snapshot.pattern_cache.expand_patterns(patterns)
    tools = [
        tool for tool in snapshot.sorted_tools if tool.active and ("writes" not in request.GET or is_coverable(tool))
    ]
    fields = list_argument_fields([tool for tool in tools if tool.code in selected_codes])
    matches = list(filter_tools_by_name(tools, request.GET.get("q", "")))
    return JsonResponse(
        {
            "tools": [
                {"code": tool.code, "title": tool.title[:100], "side_effects": tool.side_effects}
                | {"selected": tool.code in selected_codes}
                for tool in matches[:MAX_LISTED_TOOLS]
            ],
            "omitted_count": max(len(matches) - MAX_LISTED_TOOLS, 0),
            "fields": [asdict(field) for field in (*fields, *CONTEXT_FIELDS)],
            "operators": [{"key": key, **asdict(operator)} for key, operator in OPERATORS.items()],
        }
    )
