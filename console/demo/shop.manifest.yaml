metadata:
  name: shop
spec:
  permissions:
    - {code: shop.manage, roles: [user]}
  schemas:
    PageName:
      type: object
      additionalProperties: false
      required: [page]
      properties:
        page: &page {type: string, enum: [returns], title: Page}
    Page:
      type: object
      additionalProperties: false
      required: [page, text]
      properties:
        page: *page
        text: {type: string, title: Text}
    Invoice:
      type: object
      additionalProperties: false
      required: [to, order, message]
      properties:
        to: {type: string, title: To}
        order: {type: integer, title: Order}
        message: {type: string, title: Message}
  ai:
    tools:
      - code: shop.get_page
        title: Read a help page
        description: Returns the text of a help page.
        endpoint: {method: GET, path: "/pages/{page}"}
        input_schema_ref: app://shop/schemas/PageName
        side_effects: read
        requires_permissions: [shop.manage]
      - code: shop.update_page
        title: Update a help page
        description: Replaces the text of a help page.
        endpoint: {method: PUT, path: "/pages/{page}"}
        input_schema_ref: app://shop/schemas/Page
        side_effects: write
        requires_permissions: [shop.manage]
        summary: Update the {page} page
        display: {text: {kind: diff, against_context: true}}
        review_context: {tool: shop.get_page, arguments: {page: page}, compare: true}
        editable: [text]
      - code: shop.send_invoice
        title: Send an invoice
        description: Mails the invoice of an order.
        endpoint: {method: POST, path: /invoices}
        input_schema_ref: app://shop/schemas/Invoice
        side_effects: write
        requires_permissions: [shop.manage]
        summary: Send the invoice of order {order} to {to}
        destinations: [to]
        editable: [to, message]
    agents:
      - code: shop.assistant
        name: Shop assistant
        description: Proposes changes to help pages, and sends invoices.
        tool_codes: ["shop.*"]
        expose_to_mcp: true
