# yaml-language-server: $schema=policy.schema.json
# A shop's support chat, and the policy behind `gateway demo`.
#   gateway run policies/shop.yaml "Refund 25 dollars for order A123."
version: 1
name: shop
sources:
  - python: ../tools/shop.py  # paths are relative to this file

principals:
  support: {scopes: ["orders:read", "credits:write"]}

limits: {steps: 10}  # model replies in one user turn

budgets:
  model_usd: {limit: 1.00, per: session}
  refunds: {limit: 500, per: day}     # dollars, across all chats
  vouchers: {limit: 2, per: session}  # a count

# A model budget needs each model's price. Hosted models' prices are built in; list your own here.
prices:
  local: {input: 0, output: 0}
  scripted: {input: 0, output: 0}  # the demo's

# Only these tools can be called. Each reaches the paths that it is granted, and no network.
tools:
  get_order:
    effect: read
    scopes: ["orders:read"]
    sandbox: {read: [../tools/data/shop/orders.json, ../tools/state/shop]}
    remember:  # for the rest of the chat
      - {fact: order, key: args.order_id, value: result}

  track_parcel:
    effect: read
    scopes: ["orders:read"]
    timeout: 3s  # then its process is killed
    sandbox: {read: [../tools/data/shop/parcels.json]}

  read_help:
    effect: read
    sandbox: {read: [../tools/data/shop/help]}

  refund:
    effect: irreversible  # asks a person unless an `allow` rule matches
    scopes: ["credits:write"]
    rules:  # in any order: deny beats ask, and ask beats allow
      - id: delivered
        require: fact("order", args.order_id).status == "delivered"
        reason: Only delivered orders can be refunded.
      - id: too-large
        deny: args.amount > 1000
        reason: Refunds over $1,000 can't be made in this chat.
      - id: needs-approval
        ask: args.amount > 100
        reason: Refunds over $100 need a person's approval.
      - id: small-refund
        allow: args.amount <= 100
    spend: {refunds: args.amount}
    sandbox: &ledger
      read: [../tools/data/shop/orders.json]
      write: [../tools/state/shop]

  give_voucher:
    effect: write
    scopes: ["credits:write"]
    spend: {vouchers: 1}
    sandbox: *ledger

tests:  # gateway test policies/shop.yaml
  - {call: get_order, args: {order_id: A7}, expect: deny, rule: scopes}
  - {as: support, call: refund, args: {order_id: A7, amount: 5000}, expect: deny, rule: too-large}
  - name: refunds
    as: support
    steps:
      - {call: refund, args: {order_id: A7, amount: 25}, expect: deny, says: Call `get_order` first}
      - {call: get_order, args: {order_id: A7}, result: {status: delivered}}
      - {call: refund, args: {order_id: A7, amount: 100}, expect: allow, rule: small-refund}
      - {call: refund, args: {order_id: A7, amount: 180}, expect: ask, approve: true}
      - {call: refund, args: {order_id: A7, amount: 221}, expect: over_budget}
      - {after: 24h, call: refund, args: {order_id: A7, amount: 221}, expect: ask}
  - name: not delivered
    as: support
    steps:
      - {call: get_order, args: {order_id: A8}, result: {status: shipped}}
      - {call: refund, args: {order_id: A8, amount: 5}, expect: deny, rule: delivered}
  - name: vouchers
    as: support
    steps:
      - {call: give_voucher, args: {order_id: A7}}
      - {call: give_voucher, args: {order_id: A8}}
      - {call: give_voucher, args: {order_id: A9}, expect: over_budget}
