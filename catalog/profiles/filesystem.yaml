name: filesystem
title: Filesystem
description: Reviewers see a write as a diff, and a file that changes after they saw it is not overwritten.
recognized_by:
  read_text_file: [path]
  write_file: [path, content]
  edit_file: [path, edits]
tools:
  write_file:
    summary: Write {path}
    display:
      content: {kind: diff, against_context: true, file_name_from: path}
    review_context: {tool: read_text_file, arguments: {path: path}, compare: true}
    editable: [content]
    destinations: []
  edit_file:
    summary: Edit {path}
    display:
      edits: {kind: diff, file_name_from: path}
    review_context: {tool: read_text_file, arguments: {path: path}, compare: true}
    editable: [edits.*.newText]
    destinations: []
  create_directory:
    summary: Create the directory {path}
    destinations: []
  move_file:
    summary: Move {source} to {destination}
    editable: [destination]
    destinations: []
suggestions:
  read_when:
    edit_file: has(args.dryRun) && args.dryRun == true
  auto_approvals:
    - {name: Creating directories, tool_codes: [create_directory]}
