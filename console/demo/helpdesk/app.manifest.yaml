metadata:
  name: helpdesk
spec:
  permissions:
    - {code: helpdesk.ticket.read, roles: [user]}
    - {code: helpdesk.ticket.reply, roles: [support, admin]}
    - {code: helpdesk.order.refund, roles: [support, admin]}
  schemas:
    TicketFilter:
      type: object
      additionalProperties: false
      properties:
        status: {type: string, enum: [open, closed], description: Leave it out to get every ticket.}
    TicketNumber:
      type: object
      additionalProperties: false
      required: [ticket_id]
      properties:
        ticket_id: &ticket {type: integer, title: Ticket, description: The ticket's number.}
    Reply:
      type: object
      additionalProperties: false
      required: [ticket_id, body]
      properties:
        ticket_id: *ticket
        body: {type: string, minLength: 1, title: Reply, description: Sent to the customer as it is.}
    Refund:
      type: object
      additionalProperties: false
      required: [ticket_id, amount]
      properties:
        ticket_id: *ticket
        amount: {type: number, exclusiveMinimum: 0, title: Amount, description: In euros.}
  ai:
    tools:
      - code: helpdesk.list_tickets
        title: List tickets
        description: Lists your organization's tickets, the latest first.
        endpoint: {method: GET, path: /tickets}
        input_schema_ref: app://helpdesk/schemas/TicketFilter
        side_effects: read
        requires_permissions: [helpdesk.ticket.read]
      - code: helpdesk.get_ticket
        title: Read a ticket
        description: Gives one ticket with its customer, its order's total and its replies.
        endpoint: {method: GET, path: "/tickets/{ticket_id}"}
        input_schema_ref: app://helpdesk/schemas/TicketNumber
        side_effects: read
        requires_permissions: [helpdesk.ticket.read]
      - code: helpdesk.reply_to_ticket
        title: Send a reply
        description: Adds a reply to a ticket, which its customer receives.
        endpoint: {method: POST, path: "/tickets/{ticket_id}/replies"}
        input_schema_ref: app://helpdesk/schemas/Reply
        side_effects: write
        requires_permissions: [helpdesk.ticket.reply]
        approval_retry: &keyed {mode: idempotency_key, key_location: header, key_name: Idempotency-Key}
        review_context: &its_ticket {tool: helpdesk.get_ticket, arguments: {ticket_id: ticket_id}}
      - code: helpdesk.refund_order
        title: Refund an order
        description: Pays back some or all of the order that a ticket is about. It cannot be undone.
        endpoint: {method: POST, path: "/tickets/{ticket_id}/refunds"}
        input_schema_ref: app://helpdesk/schemas/Refund
        side_effects: destructive
        requires_permissions: [helpdesk.order.refund]
        approval_retry: *keyed
        review_context: *its_ticket
    agents:
      - code: helpdesk.assistant
        name: Support assistant
        description: Reads tickets, and proposes replies and refunds.
        tool_codes: ["helpdesk.*"]
        expose_to_mcp: true
      - code: helpdesk.autoresponder
        name: Autoresponder
        description: Acknowledges new tickets without waiting for a person.
        commit_mode: auto
        tool_codes: [helpdesk.list_tickets, helpdesk.reply_to_ticket]
        expose_to_mcp: true
