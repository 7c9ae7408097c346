"""`stopline batch`."""
