"""A store in PostgreSQL, for gateways on many machines. No lock is shared by all its writers."""

from gateway.store.postgres.checkpoints import CheckpointTable
from gateway.store.postgres.database import PostgresDatabase
from gateway.store.postgres.liveness import LockLiveness
from gateway.store.postgres.log import OwnChains

__all__ = ["CheckpointTable", "LockLiveness", "OwnChains", "PostgresDatabase"]
