# A click or a key press can submit a form to any address, so those tools declare no `destinations`.
# No context is compared, because a live page changes by itself.
name: playwright
title: Playwright
description: Reviewers see the page that an action applies to, the address of a navigation, and scripts as code.
recognized_by:
  browser_navigate: [url]
  browser_click: []
  browser_snapshot: []
tools:
  browser_navigate:
    summary: Open {url}
    editable: [url]
    destinations: [url]
  browser_tabs:
    summary: "Browser tabs: {action}"
    destinations: [url]
  browser_click:
    summary: Click {target}, described as “{element}”
    review_context: &page {tool: browser_snapshot}
  browser_hover:
    summary: Hover over {target}, described as “{element}”
    review_context: *page
  browser_type:
    summary: Type into {target}, described as “{element}”
    review_context: *page
    editable: [text]
  browser_fill_form:
    summary: Fill in {fields.*.name}
    display: {fields: table}
    review_context: *page
    editable: [fields.*.value]
  browser_select_option:
    summary: Select {values} in {target}
    review_context: *page
  browser_press_key:
    summary: Press {key}
    review_context: *page
  browser_drag:
    summary: Drag {startTarget} to {endTarget}
    review_context: *page
  browser_file_upload:
    summary: Upload {paths}
  browser_evaluate:
    summary: Run JavaScript in the page
    display:
      function: {kind: code, language: javascript}
    review_context: *page
  browser_run_code_unsafe:
    summary: Run JavaScript in the server's process
    display:
      code: {kind: code, language: javascript}
  browser_resize:
    summary: Resize the browser to {width} × {height}
    destinations: []
  browser_close:
    summary: Close the browser
    destinations: []
suggestions:
  auto_approvals:
    - {name: Opening known addresses, tool_codes: [browser_navigate], allow: [destructive]}
