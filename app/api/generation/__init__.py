"""The way of a generation request from its body to its reply, whichever API it came by."""
