"""The schema as it is now. A change here needs a revision in `storage/migrations`."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

metadata = MetaData()


def owned() -> list[Column[Any]]:
    """The columns of whatever a tenant has by id. Times are Unix times."""
    return [
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double, nullable=False, index=True),
        Column("num_bytes", BigInteger, nullable=False),  # charged to the tenant, its child rows' included
    ]


usage = Table(
    "usage",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("num_bytes", BigInteger, nullable=False),
)

tasks = Table(
    "tasks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("leased_until", Double, nullable=False, index=True),
    Column("expires_at", Double, nullable=False),
)

blobs = Table("blobs", metadata, *owned())

# Histories, as a tree: see `items.py`.
items = Table(
    "items",
    metadata,
    Column("key", Text, primary_key=True),
    Column("parent", Text, index=True),
    Column("tenant", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("num_bytes", BigInteger, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("ix_items_id", "tenant", "id"),
)

responses = Table(
    "responses",
    metadata,
    *owned(),
    Column("status", Text, nullable=False),
    Column("last_input", Text),  # keys in `items`
    Column("last_item", Text, index=True),
    Column("body", LargeBinary, nullable=False),  # the response object, without its output
    Column("request", LargeBinary),  # for a background response, until it ends
)

response_events = Table(
    "response_events",
    metadata,
    Column("response_id", Text, ForeignKey("responses.id", ondelete="CASCADE"), primary_key=True),
    Column("last_number", Integer, primary_key=True),  # the last of these events' `sequence_number`
    Column("events", LargeBinary, nullable=False),
    Column("delta", LargeBinary),  # what they were made from, until the response ends
)

conversations = Table("conversations", metadata, *owned(), Column("metadata", LargeBinary, nullable=False))

conversation_items = Table(
    "conversation_items",
    metadata,
    Column("conversation_id", Text, ForeignKey("conversations.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("id", Text, nullable=False, index=True),
    Column("body", LargeBinary, nullable=False),
)

files = Table(
    "files",
    metadata,
    *owned(),
    Column("purpose", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Index("ix_files_tenant", "tenant", "id"),
)

batches = Table(
    "batches",
    metadata,
    *owned(),
    Column("body", LargeBinary, nullable=False),
    Column("reads", Text, index=True),  # its input file's id, until it ends; likewise the next
    Column("checkpoint", LargeBinary),
    Index("ix_batches_tenant", "tenant", "id"),
)
