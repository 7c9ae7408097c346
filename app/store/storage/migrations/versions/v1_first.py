"""The first format."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Double, ForeignKey, Index, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def _owned() -> list[Column[Any]]:
    return [
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("expires_at", Double, nullable=False, index=True),
        Column("num_bytes", BigInteger, nullable=False),
    ]


def upgrade() -> None:
    op.create_table(
        "usage", Column("tenant", Text, primary_key=True), Column("num_bytes", BigInteger, nullable=False)
    )
    op.create_table(
        "tasks",
        Column("id", Text, primary_key=True),
        Column("tenant", Text, nullable=False),
        Column("kind", Text, nullable=False),
        Column("model", Text, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("leased_until", Double, nullable=False, index=True),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table("blobs", *_owned())
    _create_responses()
    _create_batches()


def _create_responses() -> None:
    op.create_table(
        "items",
        Column("key", Text, primary_key=True),
        Column("parent", Text, index=True),
        Column("tenant", Text, nullable=False),
        Column("id", Text, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("num_bytes", BigInteger, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Index("ix_items_id", "tenant", "id"),
    )
    op.create_table(
        "responses",
        *_owned(),
        Column("status", Text, nullable=False),
        Column("last_input", Text),
        Column("last_item", Text, index=True),
        Column("body", LargeBinary, nullable=False),
        Column("request", LargeBinary),
    )
    op.create_table(
        "response_events",
        Column("response_id", Text, ForeignKey("responses.id", ondelete="CASCADE"), primary_key=True),
        Column("last_number", Integer, primary_key=True),
        Column("events", LargeBinary, nullable=False),
        Column("delta", LargeBinary),
    )
    op.create_table("conversations", *_owned(), Column("metadata", LargeBinary, nullable=False))
    op.create_table(
        "conversation_items",
        Column("conversation_id", Text, ForeignKey("conversations.id", ondelete="CASCADE"), primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("id", Text, nullable=False, index=True),
        Column("body", LargeBinary, nullable=False),
    )


def _create_batches() -> None:
    op.create_table(
        "files",
        *_owned(),
        Column("purpose", Text, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Index("ix_files_tenant", "tenant", "id"),
    )
    op.create_table(
        "batches",
        *_owned(),
        Column("body", LargeBinary, nullable=False),
        Column("reads", Text, index=True),
        Column("checkpoint", LargeBinary),
        Index("ix_batches_tenant", "tenant", "id"),
    )
