name: memory
title: Memory
description: Reviewers see relations as tables, and the entities that a deletion would remove.
recognized_by:
  create_entities: [entities]
  delete_entities: [entityNames]
  open_nodes: [names]
tools:
  create_entities:
    summary: Create the entities {entities.*.name}
    editable: [entities.*.observations]
    destinations: []
  create_relations:
    summary: Relate {relations.*.from} to {relations.*.to}
    display: {relations: table}
    destinations: []
  add_observations:
    summary: Add observations to {observations.*.entityName}
    review_context: {tool: open_nodes, arguments: {names: observations.*.entityName}}
    editable: [observations.*.contents]
    destinations: []
  delete_entities:
    summary: Delete the entities {entityNames}
    review_context: {tool: open_nodes, arguments: {names: entityNames}, compare: true}
    destinations: []
  delete_observations:
    summary: Delete observations of {deletions.*.entityName}
    review_context: {tool: open_nodes, arguments: {names: deletions.*.entityName}}
    destinations: []
  delete_relations:
    summary: Delete relations from {relations.*.from} to {relations.*.to}
    display: {relations: table}
    destinations: []
suggestions:
  auto_approvals:
    - {name: Adding to the memory, tool_codes: [create_entities, create_relations, add_observations]}
