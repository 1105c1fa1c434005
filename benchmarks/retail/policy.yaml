# yaml-language-server: $schema=../../policies/policy.schema.json
# The written rules of the shop in tau-bench (sierra-research/tau-bench, MIT), as a policy.
# They require a look-up only of the customer and the order. So rules about a product or a gift
# card apply once that has been looked up; until then the shop's own checks stand alone.
version: 1
name: retail

defaults:
  sandbox: none
  # The shop reports a refusal as text. Such a call changed nothing, and teaches nothing.
  failed: type(result) == string && result.startsWith("Error")

tools:
  think: {effect: read}
  calculate: {effect: read}
  transfer_to_human_agents: {effect: write}
  # The catalogue is nobody's private data, so it may be read before authentication.
  list_all_product_types: {effect: read}
  get_product_details:
    effect: read
    remember: [{fact: product, key: args.product_id}]

  # The first customer who is found is the only one served.
  find_user_id_by_email: &authenticate
    effect: read
    remember: [{fact: customer, once: true}]
    rules:
      - id: one-customer
        withhold: known("customer") && !result.startsWith("Error") && result != fact("customer")
        reason: Only one customer can be helped in a conversation.
  find_user_id_by_name_zip: *authenticate

  get_user_details:
    effect: read
    rules:
      - &own-profile
        id: own-profile
        require: args.user_id == fact("customer")
        reason: Only the authenticated customer's own profile can be used.
    remember: [{fact: profile}]
  get_order_details:
    effect: read
    rules:
      - id: authenticated
        require: known("customer")
        reason: First find the customer's id, by email or by name and zip code.
      - id: own-order
        withhold: type(result) == map && result.user_id != fact("customer")
        reason: That order is another customer's.
    # So an order that is known is the customer's own, and its status has been checked.
    remember: &order [{fact: order, key: args.order_id}]

  # No change has an `allow` rule, so each asks for confirmation.
  modify_user_address:
    effect: irreversible
    rules: [*own-profile]
    remember: [{fact: profile}]

  # A change returns the order with its new status. That is what stops a second exchange or
  # return, and any change after the items have been modified.
  cancel_pending_order: &change-pending
    effect: irreversible
    remember: *order
    rules:
      - &pending
        id: pending
        require: fact("order", args.order_id).status == "pending"
        reason: Only a pending order whose items have not been modified can be changed or cancelled.
  modify_pending_order_address: *change-pending

  modify_pending_order_payment:
    <<: *change-pending
    rules:
      - *pending
      - id: other-payment-method
        deny: args.payment_method_id == fact("order", args.order_id).payment_history[0].payment_method_id
        reason: The new payment method must differ from the original one.
      - id: gift-card-covers-total
        require: >-
          !args.payment_method_id.startsWith("gift_card") || !known("profile") ||
          fact("profile").payment_methods[?args.payment_method_id].balance.orValue(-1) >=
            fact("order", args.order_id).payment_history[0].amount
        reason: A gift card must be the customer's, and its balance must cover the total.

  modify_pending_order_items:
    <<: *change-pending
    rules:
      - *pending
      - &items-in-order
        id: items-in-order
        require: >-
          size(args.item_ids) > 0 && args.item_ids.all(id,
            size(args.item_ids.filter(same, same == id)) <=
            size(fact("order", args.order_id).items.filter(item, item.item_id == id)))
        reason: List at least one item, and each no more often than it is in the order.
      - &one-for-one
        id: one-for-one
        require: >-
          size(args.new_item_ids) == size(args.item_ids) &&
          lists.range(size(args.item_ids)).all(n, args.new_item_ids[n] != args.item_ids[n])
        reason: Each item needs one new item, with different options.
      - &same-product
        id: same-product
        require: >-
          size(args.new_item_ids) != size(args.item_ids) || lists.range(size(args.item_ids)).all(n,
            fact("order", args.order_id).items.all(old,
              old.item_id != args.item_ids[n] || !known("product", old.product_id) ||
              fact("product", old.product_id).variants[?args.new_item_ids[n]].available.orValue(false)))
        reason: Each new item must be an available variant of the product that it replaces.
      - &gift-card-covers-difference
        id: gift-card-covers-difference
        require: >-
          !args.payment_method_id.startsWith("gift_card") || !known("profile") ||
          fact("order", args.order_id).items.exists(old,
            old.item_id in args.item_ids && !known("product", old.product_id)) ||
          fact("profile").payment_methods[?args.payment_method_id].balance.orValue(-1e9) >=
          sum(lists.range(size(args.item_ids)).map(n,
            fact("order", args.order_id).items.filter(old, old.item_id == args.item_ids[n]).map(old,
              [fact("product", old.product_id).variants[args.new_item_ids[n]].price, -old.price])[0]
          ).flatten())
        reason: A gift card must be the customer's, and its balance must cover the price difference.

  exchange_delivered_order_items:
    <<: *change-pending
    rules:
      - &delivered
        id: delivered
        require: fact("order", args.order_id).status == "delivered"
        reason: Only a delivered order can be returned or exchanged, and only once.
      - *items-in-order
      - *one-for-one
      - *same-product
      - *gift-card-covers-difference

  return_delivered_order_items:
    <<: *change-pending
    rules:
      - *delivered
      - *items-in-order
      - id: refund-method
        require: >-
          args.payment_method_id == fact("order", args.order_id).payment_history[0].payment_method_id ||
          args.payment_method_id.startsWith("gift_card") &&
            (!known("profile") || args.payment_method_id in fact("profile").payment_methods)
        reason: A refund goes to the original payment method, or to one of the customer's gift cards.
