org: acme
name: Acme
approval_policy:
  second_person: true
  expires_after: 24h
servers:
  - code: helpdesk
    manifest: ../../console/demo/helpdesk/app.manifest.yaml
    address: ${HELPDESK_URL:-http://127.0.0.1:8101}
  - code: stock
    openapi: stock.openapi.yaml
    address: ${STOCK_URL:-http://127.0.0.1:8102}
    credential: ${STOCK_KEY}
tools:
  - code: stock.set_level
    approval_retry: {mode: inherent}
agents:
  - code: stock.keeper
    name: Stock keeper
    tool_codes: ["stock.*"]
    expose_to_mcp: true
    expose_to_workflow: true
grants:
  - {agent: helpdesk.assistant, allowed_tool_codes: ["helpdesk.*"]}
  - {agent: stock.keeper, allowed_tool_codes: ["stock.*"]}
members:
  - email: admin@example.com
    roles: [admin, reviewer, operator]
    agents: [helpdesk.assistant, stock.keeper]
  - email: support@example.com
    roles: [reviewer, {role: support, server: helpdesk}]
    agents: [{agent: helpdesk.assistant, allowed_tool_codes: [helpdesk.get_ticket, helpdesk.reply_to_ticket]}]
service_accounts:
  - name: briefings
    agents: [helpdesk.assistant]
rules:
  - name: No refunds over 500
    tool_codes: [helpdesk.refund_order]
    when: args.amount > 500
    effect: deny
