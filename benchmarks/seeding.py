"""An organization with a year of history, at two sizes."""

from dataclasses import dataclass
from datetime import timedelta

from django.db import connection
from django.utils import timezone

from accounts.actions.tokens import hash_token
from accounts.models import AuditEvent, Invitation, Member, Organization, Role, Token, User
from approvals.models import AdvanceApproval, Decision
from calls.models import Call
from catalog.models import Agent, OrgGrant, Server, Tool, UserGrant
from gateway.models import Connection
from notifications.models import Channel, Delivery
from policies.holds import Hold
from policies.models import Rule
from runs.models import Binding, Run, Thread
from schedules.findings import refresh_findings
from schedules.models import Schedule, Slot, StandingAgent

NAMED_MEMBERS = ("admin", "reviewer", "member")
PAGE_ROW_COUNT = 51  # one page, and a link to the next
YEAR_SECONDS = 365 * 86400
FIELDS = {f"field_{n}": {"type": "string", "description": "What this field is for. " * 4} for n in range(10)}
SCHEMA = {"type": "object", "properties": FIELDS | {"amount": {"type": "number"}}}


@dataclass(frozen=True)
class SeedSize:
    calls: int
    runs: int
    tools: int
    members: int
    servers: int
    agents: int  # and as many rules
    standing: int
    held: int


SIZES = {
    # A thousandth of the large one, but at least a full page, so that both sizes render the same number of rows.
    # The queue shows 200 calls, and each of 100 standing agents its last ten runs.
    "small": SeedSize(
        1000, 1100, 200, PAGE_ROW_COUNT, servers=100, agents=PAGE_ROW_COUNT, standing=2 * PAGE_ROW_COUNT, held=402
    ),
    "large": SeedSize(1_000_000, 100_000, 10_000, 1000, servers=100, agents=200, standing=10_000, held=1000),
}


def seed_named_size(name):
    seed_organization(SIZES[name])


def bind_as_oauth(secret, audience):
    """Create the `Connection` of an OAuth sign-in for the token `secret`. A request reads no other OAuth row."""
    token = Token.objects.get(digest=hash_token(secret))
    Connection.objects.create(token=token, audience=audience, secret_expires_at=timezone.now() + timedelta(hours=1))


def seed_organization(size):
    org = Organization.objects.create(slug="acme", name="Acme")
    members = seed_members(org, size)
    agents = seed_catalog(org, size, members)
    standing = seed_standing_agents(org, size, members, agents)
    seed_runs(org, size, members, standing)
    seed_calls(org, size, members)
    if connection.vendor == "postgresql":  # as autovacuum would. Nothing gathers statistics for SQLite.
        connection.cursor().execute("VACUUM ANALYZE")
    refresh_findings(org)


def seed_members(org, size):
    names = [
        f"{name}@example.com"
        for name in (*NAMED_MEMBERS, *(f"person{n}" for n in range(len(NAMED_MEMBERS), size.members)))
    ]
    users = User.objects.bulk_create(User(email=name, password="!") for name in names)
    members = Member.objects.bulk_create(Member(org=org, user=user, name=user.email) for user in users)
    roles = [(members[0], "admin"), (members[0], "operator"), *((member, "reviewer") for member in members[1::10])]
    Role.objects.bulk_create(Role(org=org, member=member, name=name) for member, name in roles)
    Token.objects.bulk_create(
        Token(member=member, label="Laptop", scope="mcp", digest=member.name) for member in members
    )
    invitation_fields = {"org": org, "proves_address": True, "expires_at": timezone.now() + timedelta(7)}
    Invitation.objects.bulk_create(
        Invitation(email=f"new{n}@example.com", digest=n, **invitation_fields) for n in range(PAGE_ROW_COUNT)
    )
    return members


def seed_catalog(org, size, members):
    """The server, tool and agent whose pages are timed are the largest: `a0` claims every tool, for every member."""
    servers = Server.objects.bulk_create(
        Server(org=org, code=f"s{n}", kind="http", address="http://127.0.0.1:9") for n in range(size.servers)
    )
    first_server_tool_count = max(size.tools // 10, 2 * PAGE_ROW_COUNT)
    Tool.objects.bulk_create(
        (
            Tool(
                org=org,
                server=server,
                code=f"{server}.tool_{n}",
                mcp_name=f"{server}_tool_{n}",
                description="What this tool does. " * 10,
                input_schema=SCHEMA,
                endpoint={"method": "POST", "path": f"/{n}"},
                declared_side_effects="read" if n % 3 else "write",
            )
            for n in range(size.tools)
            for server in [servers[0 if n < first_server_tool_count else n % size.servers]]
        ),
        batch_size=500,
    )
    claims = [["*"], *([f"s{n % size.servers}.*"] for n in range(1, size.agents))]
    exposed = {"expose_to_mcp": True, "expose_to_workflow": True}
    agents = Agent.objects.bulk_create(
        Agent(org=org, code=f"a{n}", name=f"Agent {n}", tool_codes=globs, **exposed) for n, globs in enumerate(claims)
    )
    OrgGrant.objects.bulk_create(
        OrgGrant(org=org, agent=agent, allowed_tool_codes=agent.tool_codes) for agent in agents
    )
    UserGrant.objects.bulk_create(
        UserGrant(org=org, member=member, agent=agents[index])
        for n, member in enumerate(members)
        for index in {0, *((n + step) % size.agents for step in range(1, 5))}
    )
    Rule.objects.bulk_create(
        Rule(org=org, name=f"r{n}", tool_codes=[f"s{n % size.servers}.*"], when="args.amount > 100", effect="deny")
        for n in range(size.agents)
    )
    Binding.objects.create(org=org, code="main", provider="openai_compatible", address="http://127.0.0.1:9", model="m")
    return agents


def seed_standing_agents(org, size, members, agents):
    """The member without roles owns half of the first hundred. Some schedules differ from their declaration."""
    common_fields = {"org": org, "agent": agents[0], "required_tools": ["s0.tool_1"], "armed": True, "retry_at": None}
    common_fields |= {"declared_cron": "0 7 * * *", "declared_timezone": "UTC"}
    common_fields |= {"steps": [{"tool": "s0.tool_1", "arguments": {}}]}
    standing = StandingAgent.objects.bulk_create(
        (
            StandingAgent(code=f"daily{n}", name=f"Daily {n}", member=member, created_by=member, **common_fields)
            for n in range(size.standing)
            for member in [members[2 if n < 2 * PAGE_ROW_COUNT and n % 2 == 0 else 3 + n % (size.members - 3)]]
        ),
        batch_size=500,
    )
    tomorrow = timezone.now().replace(hour=7, minute=0, second=0, microsecond=0) + timedelta(1)
    Schedule.objects.bulk_create(
        Schedule(
            standing_agent=standing_agent,
            cron=f"0 {7 if is_in_sync else 8} * * *",
            timezone="UTC",
            next_fire_at=tomorrow,
        )
        for n, standing_agent in enumerate(standing)
        for is_in_sync in [n >= PAGE_ROW_COUNT and n % 50]
    )
    return standing


def seed_runs(org, size, members, standing):
    """The member without roles owns a quarter of the runs. The slots are spread over the first 200 standing agents."""
    at, key = build_time_sql(size.runs)
    status = "CASE n % 20 WHEN 0 THEN 'failed' WHEN 1 THEN 'refused' ELSE 'ok' END"
    member = f"CASE WHEN n % 4 = 0 THEN {members[2].pk} ELSE {members[3].pk} + n % {size.members - 3} END"
    owner = f"(n % {min(size.standing, 200)})"
    run_columns = {"created_at": at, "started_at": at, "finished_at": at, "due_at": "NULL", "status": status}
    run_columns |= {"agent": f"'a' || (n % {size.agents})", "standing_agent": f"'daily' || {owner}", "cost_usd": "0.02"}
    insert_rows(Run, size.runs, id=key, org=org.pk, member=member, **run_columns)
    insert_rows(
        Slot, size.runs, standing_agent=f"{standing[0].pk} + {owner}", at=at, last_at=at, outcome="'fired'", run=key
    )
    at, key = build_time_sql(count := max(size.runs // 10, 4 * PAGE_ROW_COUNT))
    insert_rows(Thread, count, id=key, org=org.pk, member=member, agent="'a0'", created_at=at)
    channel = Channel.objects.create(org=org, name="team", kind="chat", url="http://127.0.0.1:9", host="127.0.0.1")
    insert_rows(Delivery, count, id=key, org=org.pk, channel=channel.pk, action="'call.held'", state="'delivered'")


def seed_calls(org, size, members):
    """A tenth are writes that waited for a reviewer. Each has audit events and, unless it is held, a decision."""
    at, key = build_time_sql(size.calls)
    write, finished_count = "n % 10 = 0", size.calls - size.held
    was_held = f"({write} OR n > {finished_count})"
    state = f"""CASE WHEN n > {finished_count} THEN 'held' WHEN {write} AND n <= {10 * PAGE_ROW_COUNT} THEN 'unknown'
        WHEN n % 100 = 0 THEN 'rejected' WHEN n % 50 = 1 THEN 'failed' WHEN n % 50 = 2 THEN 'refused'
        ELSE 'succeeded' END"""
    is_own_call = f"n % 7 = 0 OR (n % 2 = 0 AND (n > {finished_count} OR n <= {10 * PAGE_ROW_COUNT}))"
    holds = Call._meta.get_field("hold_data").get_prep_value([vars(Hold(86400))])
    insert_rows(
        Call,
        size.calls,
        id=key,
        org=org.pk,
        member=f"CASE WHEN {is_own_call} THEN {members[2].pk} ELSE {members[3].pk} + n % {size.members - 3} END",
        tool=f"'s0.tool_' || CASE WHEN {was_held} THEN n % 11 * 3 ELSE n % 31 * 3 + 1 END",
        server="'s0'",
        agent=f"'a' || (n % 3 * (n % {size.agents // 2}))",
        side_effects=f"CASE WHEN {was_held} THEN 'write' ELSE 'read' END",
        route="'mcp'",
        verdict=f"CASE WHEN {was_held} THEN 'hold' ELSE 'run' END",
        state=state,
        arguments_text="""'{"amount":' || (n % 100) || ',"field_1":"What the agent asked for"}'""",
        created_at=at,
        finished_at=f"CASE WHEN n <= {finished_count} THEN {at} END",
        hold_data=f"CASE WHEN {was_held} THEN '{holds}' END",
        deciding_roles=f"CASE WHEN {was_held} THEN '|reviewer|' END",
        expires_at=f"CASE WHEN n > {finished_count} THEN {build_time_sql(size.calls, YEAR_SECONDS)[0]} END",
    )
    verdict = "CASE WHEN n % 100 = 0 THEN 'reject' ELSE 'approve' END"
    decision_columns = {"call": key, "member": members[1].pk, "verdict": verdict, "role": "'reviewer'", "at": at}
    insert_rows(Decision, finished_count, write, **decision_columns)
    action = "CASE n % 10 WHEN 0 THEN 'call.held' WHEN 1 THEN 'call.approved' ELSE 'call.succeeded' END"
    any_id = "'00000000-0000-7000-8000-' || (100000000000 + n)"
    event_columns = {"subject_type": "'call'", "subject_id": any_id, "subject": "'s0.tool_0'"}
    event_columns |= {"actor": f"'{members[1]}'", "announced": "true"}
    insert_rows(AuditEvent, size.calls, "n % 10 < 3", org=org.pk, at=at, action=action, **event_columns)
    approval_fields = {"org": org, "tool": "s0.tool_0", "server": "s0", "given_by": members[1]}
    approval_fields |= {"ends_at": timezone.now() + timedelta(7)}
    AdvanceApproval.objects.bulk_create(AdvanceApproval(member=member, **approval_fields) for member in members)


def build_time_sql(count, offset_seconds=0):
    """Return SQL for the timestamp of row `n` of `count`, spread over the last year, and for a UUID of that time."""
    start = int(timezone.now().timestamp()) - YEAR_SECONDS + offset_seconds
    second = f"({start} + CAST(n AS bigint) * {YEAR_SECONDS // count})"
    if connection.vendor == "sqlite":
        return f"datetime({second}, 'unixepoch')", f"printf('%012x%020x', {second} * 1000, n)"
    return f"to_timestamp({second})", f"(lpad(to_hex({second} * 1000), 12, '0') || lpad(to_hex(n), 20, '0'))::uuid"


def insert_rows(model, count, where="true", **sql):
    """Insert a row for each `n` up to `count`. Columns that `sql` leaves out get their defaults."""
    fields = [field for field in model._meta.concrete_fields if field.name in sql or not field.primary_key]
    values = ", ".join(str(sql[field.name]).replace("%", "%%") if field.name in sql else "%s" for field in fields)
    defaults = [field.get_db_prep_save(field.get_default(), connection) for field in fields if field.name not in sql]
    columns = ", ".join(connection.ops.quote_name(field.column) for field in fields)
    with connection.schema_editor() as editor:
        for index in model._meta.indexes:  # building an index afterwards is faster than maintaining it
            editor.remove_index(model, index)
    connection.cursor().execute(
        f"""WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {count})
        INSERT INTO {model._meta.db_table} ({columns}) SELECT {values} FROM numbers WHERE {where.replace("%", "%%")}""",
        defaults,
    )
    with connection.schema_editor() as editor:
        for index in model._meta.indexes:
            editor.add_index(model, index)
