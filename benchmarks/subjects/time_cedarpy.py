import cedarpy

from benchmarks.subjects import job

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


def _text(tools):
    return REFUND + "".join(map(OTHER.format, range(tools - 1)))


def _loaded(text):
    policies, entities = cedarpy.PolicySet.from_str(text), cedarpy.Entities.from_json_str("[]")
    return lambda args: cedarpy.is_authorized(WHO | {"context": args}, policies, entities).allowed


def check(_folder, tools=20):
    return job.decisions(_loaded(_text(tools)))


def load(_folder, tools):
    text = _text(tools)
    return job.loads(lambda: _loaded(text))
