# yaml-language-server: $schema=policy.schema.json
# A daily assistant: a clock, and a to-do list that is kept between chats.
#   gateway run policies/assistant.yaml "Remind me to buy tea tomorrow."
version: 1
name: assistant
sources:
  - python: ../tools/assistant.py  # paths are relative to this file

limits: {steps: 8, calls: 30}  # in one user turn

budgets:
  new_todos: {limit: 50, per: day}  # so that a model in a loop can't flood the list
  # To cap what a paid model costs, add this. A model with no known price then needs `prices`.
  # model_usd: {limit: 0.50, per: session}

# Only these tools can be called. Each reaches what it is granted, and no network.
tools:
  get_datetime:
    effect: read
    sandbox: {env: [TZ]}  # your time zone, if that variable sets it
  list_todos:
    effect: read
    sandbox: {read: [../tools/state/assistant]}
  add_todo:
    effect: write
    spend: {new_todos: 1}
    sandbox: {write: [../tools/state/assistant]}

tests:  # gateway test policies/assistant.yaml
  - {call: get_datetime, expect: allow}
  - {call: list_todos, expect: allow}
  - {call: add_todo, args: {text: Buy tea, due: 2027-01-04}, expect: allow}
  - {call: add_todo, args: {text: Buy tea, due: tomorrow}, expect: invalid}
  - {call: clear_todos, expect: deny, rule: allowlist}
