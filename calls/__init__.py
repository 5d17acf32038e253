"""The call ledger, admission, attempts, rule windows and the sender."""
