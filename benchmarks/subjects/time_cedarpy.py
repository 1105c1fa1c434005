import cedarpy
import job

REFUND = """
permit (principal, action == Action::"refund", resource) when { context.amount <= 100 };
@ask("yes")
permit (principal, action == Action::"refund", resource) when { context.amount > 100 };
forbid (principal, action == Action::"refund", resource) when { context.amount > 1000 };
forbid (principal, action == Action::"refund", resource)
    unless { context.email like "*@example.com" };
"""
OTHER = 'permit (principal, action == Action::"tool_{}", resource) when {{ context.n <= 10 }};'
WHO = {"principal": 'Agent::"a"', "action": 'Action::"refund"', "resource": 'Shop::"s"'}


def check(tools):
    def prepare(_folder):
        policies = cedarpy.PolicySet.from_str(REFUND + "".join(map(OTHER.format, range(tools - 1))))
        entities = cedarpy.Entities.from_json_str("[]")
        return lambda args: (
            cedarpy.is_authorized(WHO | {"context": args}, policies, entities).allowed
        )

    return prepare


job.serve({"check 20": check(20), "check 1000": check(1000)})
