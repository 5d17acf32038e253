# What the MCP conformance suite tests and Countersign does not advertise. Any other failure fails the tests, and so does
# an entry here that passes. Where a scenario also tests what is advertised, only its other checks are named.
server:
  # No `logging` capability, which 2026-07-28 deprecates. Members share a server's session, and its log lines do not say
  # whose call they are about.
  - logging-set-level
  - tools-call-with-logging

  # No `sampling`, `elicitation` or `roots` is offered to a tool's server. The answer would steer a call past the
  # arguments that rules and reviewers saw, and an approved call runs with no client there.
  - tools-call-sampling
  - tools-call-elicitation
  - elicitation-sep1034-defaults
  - elicitation-sep1330-enums
  - server-stateless:sep-2575-server-rejects-undeclared-capability
  - server-stateless:sep-2575-missing-capability-http-400
  - input-required-result-basic-elicitation
  - input-required-result-basic-sampling
  - input-required-result-basic-list-roots
  - input-required-result-request-state
  - input-required-result-multiple-input-requests
  - input-required-result-multi-round
  - input-required-result-non-tool-request
  - input-required-result-result-type
  - input-required-result-tampered-state
  - input-required-result-capability-check
  - input-required-result-missing-input-response
  - input-required-result-validate-input

  # The suite changes the list by calling a tool, and only an admin can change it here. test_waiting.py covers this.
  - server-stateless:sep-2575-server-sends-tools-list-changed-on-subscription

  # No `resources` capability: grants and approvals are for tools.
  - resources-list
  - resources-read-text
  - resources-read-binary
  - resources-templates-read
  - resources-subscribe
  - resources-unsubscribe
  - sep-2164-resource-not-found
  - caching:sep-2549-resources-list-caching-hints
  - caching:sep-2549-resources-templates-list-caching-hints

  # No `prompts` capability, for the same reason.
  - prompts-list
  - prompts-get-simple
  - prompts-get-with-args
  - prompts-get-embedded-resource
  - prompts-get-with-image
  - caching:sep-2549-prompts-list-caching-hints

  # No `completions` capability: it completes the arguments of prompts and resources.
  - completion-complete
