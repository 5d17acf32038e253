name: git
title: Git
description: Reviewers see the staged diff of a commit, and a commit waits again if that diff changes after they saw it.
recognized_by:
  git_commit: [repo_path, message]
  git_diff_staged: [repo_path]
  git_status: [repo_path]
tools:
  git_commit:
    summary: Commit “{message}” in {repo_path}
    review_context: {tool: git_diff_staged, arguments: {repo_path: repo_path}, compare: true, display: unified_diff}
    editable: [message]
    destinations: []
  git_add:
    summary: Stage {files} in {repo_path}
    review_context: &status {tool: git_status, arguments: {repo_path: repo_path}}
    destinations: []
  git_reset:
    summary: Unstage all changes in {repo_path}
    review_context: {tool: git_diff_staged, arguments: {repo_path: repo_path}, display: unified_diff}
    destinations: []
  git_create_branch:
    summary: Create the branch {branch_name} in {repo_path}
    editable: [branch_name]
    destinations: []
  git_checkout:
    summary: Check out {branch_name} in {repo_path}
    review_context: *status
    destinations: []
suggestions:
  auto_approvals:
    - {name: Staging and branching, tool_codes: [git_add, git_create_branch]}
