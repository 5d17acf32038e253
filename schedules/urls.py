from django.urls import path

from schedules.views import check_ins, editor, external_schedules, findings, standing_agents

urlpatterns = [
    # No code starts with a dash, so these paths cannot collide with a standing agent's.
    path("standing-agents/-/new/", editor.add_standing_agent, name="new_standing_agent"),
    path("standing-agents/-/draft/", editor.show_draft, name="draft_standing_agent"),
    path("standing-agents/-/tools/", editor.show_tool_picker, name="tool_picker"),
    path("standing-agents/-/steps/", editor.describe_steps, name="describe_steps"),
    path("standing-agents/-/explain/", editor.explain_schedule, name="explain_schedule"),
    path("standing-agents/-/offer-tool/", editor.add_arming_tool, name="offer_arming_tool"),
    path("standing-agents/<str:code>/edit/", editor.edit_standing_agent, name="edit_standing_agent"),
    path("standing-agents/<str:code>/remove/", editor.remove_standing_agent, name="remove_standing_agent"),
    path("external-schedules/-/new/", external_schedules.add_external_schedule, name="new_external_schedule"),
    path("external-schedules/<str:code>/", external_schedules.show_external_schedule, name="external_schedule"),
    path(
        "external-schedules/<str:code>/edit/", external_schedules.edit_external_schedule, name="edit_external_schedule"
    ),
    path("external-schedules/<str:code>/reconcile/", external_schedules.show_reconciliation, name="reconcile_external"),
    path(
        "external-schedules/<str:code>/keep-firing/",
        external_schedules.declare_effective_schedule,
        name="declare_effective_schedule",
    ),
    path(
        "external-schedules/<str:code>/rotate-url/", external_schedules.rotate_check_in_url, name="rotate_check_in_url"
    ),
    path(
        "external-schedules/<str:code>/clear-entries/",
        external_schedules.clear_scheduler_entries,
        name="clear_scheduler_entries",
    ),
    path(
        "external-schedules/<str:code>/remove/",
        external_schedules.remove_external_schedule,
        name="remove_external_schedule",
    ),
    path("ping/<str:token>", check_ins.receive_check_in, name="check_in"),
    path("ping/<str:token>/", check_ins.receive_check_in),
    path("ping/<str:token>/<str:suffix>", check_ins.receive_check_in),
    path("findings/", findings.list_findings, name="findings"),
    path("findings/<int:finding_id>/", findings.show_finding, name="finding"),
    path("findings/<int:finding_id>/snooze/", findings.snooze_finding, name="snooze_finding"),
    path("findings/<int:finding_id>/owner/", findings.assign_finding, name="assign_finding"),
    path("standing-agents/", standing_agents.list_standing_agents, name="standing_agents"),
    path("standing-agents/-/timeline/", standing_agents.show_timeline, name="timeline"),
    path("standing-agents/<str:code>/", standing_agents.show_standing_agent, name="standing_agent"),
    path("standing-agents/<str:code>/reconcile/", standing_agents.show_reconciliation, name="reconcile"),
    path("standing-agents/<str:code>/schedule/", standing_agents.edit_schedule, name="reschedule"),
    path("standing-agents/<str:code>/use-declared/", standing_agents.use_declared_schedule, name="use_declared"),
    path("standing-agents/<str:code>/keep-firing/", standing_agents.keep_current_schedule, name="keep_firing"),
    path(
        "standing-agents/<str:code>/pause/", standing_agents.set_paused, {"paused": True}, name="pause_standing_agent"
    ),
    path(
        "standing-agents/<str:code>/resume/",
        standing_agents.set_paused,
        {"paused": False},
        name="resume_standing_agent",
    ),
    path("standing-agents/<str:code>/run/", standing_agents.run_now, name="run_standing_agent"),
    path("standing-agents/<str:code>/arm/", standing_agents.retry_standing_agent_arming, name="arm_standing_agent"),
]
