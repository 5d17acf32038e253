org: acme
name: Acme Outfitters
servers:
  - code: helpdesk
    manifest: helpdesk/app.manifest.yaml
    address: ${HELPDESK_URL}
  - code: shop
    manifest: shop.manifest.yaml
    address: ${SHOP_URL}
grants:
  - agent: helpdesk.assistant
    allowed_tool_codes: ["helpdesk.*"]
  - agent: shop.assistant
    allowed_tool_codes: ["shop.*"]
members:
  - email: admin@example.com
    roles: [admin, reviewer, operator, auditor]
    agents: [helpdesk.assistant]
  - email: reviewer@example.com
    roles: [reviewer]
  - email: finance@example.com
    roles: [reviewer]
  - email: operator@example.com
    roles: [operator]
  - email: support@example.com
    roles: [{role: support, server: helpdesk}]
    agents: [helpdesk.assistant, shop.assistant]
rules:
  - name: Large refunds
    tool_codes: [helpdesk.refund_order]
    when: args.amount > 50
    effect: hold
    quorum: 2
  - name: No refund over 200
    tool_codes: [helpdesk.refund_order]
    when: args.amount > 200
    effect: deny
service_accounts:
  - name: briefings
    agents: [helpdesk.assistant]
standing_agents:
  - &briefing
    code: morning-briefing
    name: Morning briefing
    agent: helpdesk.assistant
    run_as: briefings
    schedule: "0 13 * * *"
    timezone: UTC
    required_tools: [helpdesk/list_tickets]
    steps: [{tool: helpdesk/list_tickets, arguments: {status: open}}]
  - <<: *briefing
    code: backlog-check
    name: Backlog check
    schedule: "*/15 * * * *"
  - <<: *briefing
    code: evening-handover
    name: Evening handover
    schedule: "0 18 * * MON-FRI"
    timezone: America/New_York
  - <<: *briefing
    code: weekly-digest
    name: Weekly digest
    schedule: "30 8 * * MON"
    timezone: Europe/Berlin
    steps: [{tool: helpdesk/list_tickets, arguments: {status: closed}}]
