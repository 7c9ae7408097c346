"""How a sequence becomes calls to the library, and when each may be made."""
