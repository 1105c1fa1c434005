# yaml-language-server: $schema=policy.schema.json
# A weather helper that changes nothing.
#   gateway run policies/weather.yaml "臺北市現在華氏幾度？"
version: 1
name: weather
sources:
  - python: ../tools/weather.py  # paths are relative to this file

limits: {steps: 8, calls: 30}  # in one user turn

# To cap what a paid model costs, add this. A model with no known price then needs `prices`.
# budgets:
#   model_usd: {limit: 0.50, per: session}

defaults: {timeout: 10s}

# Only these tools can be called. One with no `sandbox` key is confined, with no grants.
tools:
  get_weather:
    effect: read
    sandbox: {read: [../tools/data/weather.json]}
  convert_temperature:
    effect: read
    schema: {properties: {value: {maximum: 1_000_000_000}}}  # on top of the tool's own
  calculate:
    effect: read

tests:  # gateway test policies/weather.yaml
  - {call: get_weather, args: {city: 臺北市}, expect: allow}
  - {call: calculate, args: {expression: 2 + 3}, expect: allow}
  - {call: convert_temperature, args: {value: 28, from_unit: celsius, to_unit: kelvin}, expect: allow}
  - {call: get_weather, args: {town: 臺北市}, expect: invalid}
  - {call: send_email, expect: deny, rule: allowlist}
