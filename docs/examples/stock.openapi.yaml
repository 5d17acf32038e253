openapi: 3.1.0
info: {title: Stock, version: "1"}
security: [{key: []}]
paths:
  /items/{sku}:
    parameters:
      - {name: sku, in: path, required: true, description: The item's code., schema: {type: string}}
    get:
      operationId: get_level
      summary: Read how many of an item are in stock
    put:
      operationId: set_level
      summary: Set how many of an item are in stock
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [count]
              properties:
                count: {type: integer, minimum: 0, description: How many were counted.}
components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-Api-Key}
