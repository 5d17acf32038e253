from django.urls import path, re_path

from calls.views import condition_builder, explanations, ledger, rules, stop

urlpatterns = [
    path("agents/<str:code>/disable/", stop.disable_agent, name="disable_agent"),
    path("calls/", ledger.list_calls, name="calls"),
    re_path(r"^exports/calls\.(?P<format>csv|jsonl)$", ledger.export_calls, name="export_calls"),
    re_path(r"^exports/writes\.(?P<format>csv|jsonl)$", ledger.export_writes, name="export_writes"),
    path("rules/", rules.list_rules, name="rules"),
    path("rules/new/", rules.edit_rule, name="new_rule"),
    path("rules/options/", condition_builder.get_builder_options, name="builder_options"),
    path("rules/<int:rule_id>/", rules.edit_rule, name="rule"),
    path("rules/<int:rule_id>/switch/", rules.set_rule_state, name="switch_rule"),
    path("stop/", stop.edit_stop_switches, name="stop"),
    path("why/", explanations.show_explanation, name="why"),
    path("why/tools/", explanations.suggest_tools, name="suggest_tools"),
]
