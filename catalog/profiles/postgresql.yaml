name: postgresql
title: PostgreSQL
description: Reviewers see each SQL statement with its tables, and a warning if it has no WHERE clause.
recognized_by:
  execute_sql: [sql]
  list_objects: [schema_name]
  get_object_details: [schema_name, object_name]
tools:
  execute_sql:
    summary: Run {sql}
    display:
      sql: {kind: sql, dialect: postgres}
    editable: [sql]
  explain_query:
    summary: Explain {sql}
    display:
      sql: {kind: sql, dialect: postgres}
# The server marks this tool read-only, but with `analyze` it executes the statement and commits.
side_effects:
  explain_query: destructive
suggestions:
  read_when:
    execute_sql: sql.isReadOnly(args.sql)
    explain_query: sql.isReadOnly(args.sql)
