# `owner` and `repo` are not declared as `destinations`, because each would be known by itself and not as a pair.
name: github
title: GitHub
description: Reviewers see comments as Markdown, files as code, and the issue or pull request that a call changes.
recognized_by:
  pull_request_read: [method, owner, repo, pullNumber]
  create_pull_request: [owner, repo, title, head, base]
tools:
  add_issue_comment:
    summary: Comment on {owner}/{repo}#{issue_number}
    display: &markdown_body {body: markdown}
    review_context: &issue
      tool: issue_read
      arguments: {method: {value: get}, owner: owner, repo: repo, issue_number: issue_number}
    editable: [body]
  issue_write:
    summary: "Issue in {owner}/{repo}: {method} “{title}”"
    display: *markdown_body
    editable: [title, body]
  create_issue:
    summary: Open the issue “{title}” in {owner}/{repo}
    display: *markdown_body
    editable: [title, body]
    effect_key: [owner, repo, title]
  update_issue_body:
    summary: Replace the description of {owner}/{repo}#{issue_number}
    display: *markdown_body
    review_context: *issue
    editable: [body]
  create_pull_request:
    summary: Open the pull request “{title}” in {owner}/{repo}, from {head} into {base}
    display: *markdown_body
    editable: [title, body]
  update_pull_request:
    summary: Update {owner}/{repo}#{pullNumber}
    display: *markdown_body
    review_context: &pull_request
      tool: pull_request_read
      arguments: {method: {value: get}, owner: owner, repo: repo, pullNumber: pullNumber}
    editable: [title, body]
  merge_pull_request:
    summary: Merge {owner}/{repo}#{pullNumber}
    review_context:
      tool: pull_request_read
      arguments: {method: {value: get_diff}, owner: owner, repo: repo, pullNumber: pullNumber}
      compare: true
      display: unified_diff
    editable: [commit_title, commit_message]
  pull_request_review_write:
    summary: "Review of {owner}/{repo}#{pullNumber}: {method} {event}"
    display: *markdown_body
    review_context: *pull_request
    editable: [body]
  add_comment_to_pending_review:
    summary: Comment on {path} in {owner}/{repo}#{pullNumber}
    display: *markdown_body
    editable: [body]
  add_reply_to_pull_request_comment:
    summary: Reply to comment {commentId} in {owner}/{repo}
    display: *markdown_body
    editable: [body]
  create_or_update_file:
    summary: Write {path} on {branch} of {owner}/{repo}
    display:
      content: {kind: code, file_name_from: path}
    editable: [content, message]
  push_files:
    summary: Push {files.*.path} to {branch} of {owner}/{repo}
    display: {files.*.content: code}
    editable: [message]
  delete_file:
    summary: Delete {path} on {branch} of {owner}/{repo}
    editable: [message]
  create_branch:
    summary: Create the branch {branch} in {owner}/{repo}
    editable: [branch]
  create_repository:
    summary: "Create the repository {name} (private: {private})"
    editable: [description, private]
  fork_repository:
    summary: Fork {owner}/{repo}
  delete_repository:
    summary: Delete the repository {owner}/{repo}
  create_gist:
    summary: "Create the gist {filename} (public: {public})"
    display:
      content: {kind: code, file_name_from: filename}
    editable: [content, description, public]
  actions_run_trigger:
    summary: "Actions in {owner}/{repo}: {method}"
