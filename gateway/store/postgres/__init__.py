"""A store in PostgreSQL, for gateways on many machines. No lock is shared by all its writers."""

from gateway.store.postgres.checkpoints import CheckpointTable
from gateway.store.postgres.database import PostgresDatabase
from gateway.store.postgres.log import OwnChains
from gateway.store.postgres.owners import LockOwners

__all__ = ["CheckpointTable", "LockOwners", "OwnChains", "PostgresDatabase"]
